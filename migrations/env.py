"""Runs the revisions on the connection that `quantab db upgrade` hands over, inside its transaction."""

from alembic import context

from quantab_platform.store.migrate import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
