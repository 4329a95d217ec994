"""The intervals and tests that reports and studies share."""
