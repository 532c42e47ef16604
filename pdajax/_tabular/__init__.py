"""From a table to a problem and back: what the estimators and the command share."""
