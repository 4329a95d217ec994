"""The ClientApp, which joins a run and trains, and the policy and audit log of a real site."""
