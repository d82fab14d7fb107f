"""Simulates data entry. Each command changes a system's database, and registers the change."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click
from database import TABLES, Transaction, open_transaction, register_change, save_product
from sqlalchemy.exc import DBAPIError

SYSTEMS = ["erp", "till1", "till2", "till3"]
SYSTEM = click.argument("system", type=click.Choice(SYSTEMS))


@contextmanager
def record_change(system: str, object_type: str, reference: str) -> Iterator[Transaction]:
    """Yield a transaction that also registers the object. It needs no running node."""
    try:
        with open_transaction(system) as db:
            yield db
            register_change(db, object_type, reference)
    except DBAPIError as error:
        raise click.ClickException(f"{object_type} {reference} was not saved: {error.orig}") from None


@click.group(help=__doc__)
def clerk() -> None:
    pass


@clerk.command("init")
def create_tables() -> None:
    """Create each system's tables. Standard input has the outbox's DDL, from `qmgr sql schema`."""
    outbox_statements = sys.stdin.read().split(";\n")[:-1]
    if not outbox_statements:
        raise click.ClickException("The outbox's DDL is missing. Run: qmgr sql schema erp | python clerk.py init")
    for system in SYSTEMS:
        with open_transaction(system) as db:
            for statement in TABLES + outbox_statements:
                db.execute(statement)


@clerk.command("product")
@SYSTEM
@click.argument("sku")
@click.argument("name")
def set_product(system: str, sku: str, name: str) -> None:
    """Add or rename a product."""
    with record_change(system, "Product", sku) as db:
        save_product(db, sku, name)


@clerk.command("price")
@click.argument("sku")
@click.argument("cents", type=click.IntRange(0, 10**9))
def set_price(sku: str, cents: int) -> None:
    """Set a price, at the head office."""
    with record_change("erp", "Price", sku) as db:
        if not db.execute("UPDATE products SET cents = :cents WHERE sku = :sku", cents=cents, sku=sku).rowcount:
            raise click.ClickException(f"There is no product {sku}. Add it first.")


@clerk.command("order")
@SYSTEM
@click.argument("number")
@click.argument("sku")
@click.argument("quantity", type=click.IntRange(1, 10**9))
def create_order(system: str, number: str, sku: str, quantity: int) -> None:
    """Create an order, in a shop."""
    with record_change(system, "Order", number) as db:
        db.execute("INSERT INTO orders VALUES (:number, :sku, :quantity)", number=number, sku=sku, quantity=quantity)


@clerk.command("show")
@SYSTEM
def show_products(system: str) -> None:
    """Print a system's products, prices and sales."""
    with open_transaction(system) as db:
        rows = db.execute("SELECT sku, name, cents, quantity FROM products LEFT JOIN sold USING (sku) ORDER BY sku")
        for sku, name, cents, sold_quantity in rows:
            columns = [name, None if cents is None else f"{cents / 100:.2f}", sold_quantity and f"{sold_quantity} sold"]
            click.echo(f"{sku}: {', '.join(filter(None, columns))}")


if __name__ == "__main__":
    clerk()
