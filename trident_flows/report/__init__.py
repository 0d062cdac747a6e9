"""Shows history to people and to Prometheus. docs/report.md says what each figure means."""
