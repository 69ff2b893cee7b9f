"""Reading a table or a query from SQLite, DuckDB or PostgreSQL."""
