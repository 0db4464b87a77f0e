"""The PostgreSQL ledger, shared by several engines of which one is the leader."""
