"""The audit, and the checking and comparing of stored audits."""
