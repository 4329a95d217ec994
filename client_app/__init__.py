"""The ClientApp: joins a run, builds the strategy's client and keeps its state."""
