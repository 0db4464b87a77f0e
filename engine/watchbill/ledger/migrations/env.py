"""Alembic's entry point. It runs on the writer's connection, inside the writer's transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
