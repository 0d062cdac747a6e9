"""One attempt in one sized process, within a budget. Knows no orchestrator."""
