"""The handlers for products, which the head office and the shops both send and receive."""

import msgspec
from database import mark_applied, open_transaction, save_product
from documents import Product

import qmgr


def register_product_handlers(app: qmgr.App) -> None:
    """Add the outgoing and the incoming handler for products to `app`."""

    @app.outgoing("Product")
    def send_product(registration: qmgr.Message) -> qmgr.Publication | None:
        with open_transaction(app.system) as db:
            row = db.execute("SELECT sku, name FROM products WHERE sku = :sku", sku=registration.body.decode()).first()
        if row is None:
            return None
        product = Product(*row)
        return qmgr.Publication("product", msgspec.json.encode(product), key=f"product {product.sku}")

    @app.incoming("product")
    def receive_product(message: qmgr.Message) -> None:
        product = msgspec.json.decode(message.body, type=Product)
        with open_transaction(app.system) as db:
            if mark_applied(db, message):
                save_product(db, product.sku, product.name)
