"""The `pdajax` command: config → run → report. Nothing else imports it."""
