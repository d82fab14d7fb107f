"""A shop's handlers: qmgr work shop:till1"""

import msgspec
from catalogue import register_product_handlers
from database import mark_applied, open_transaction, require_product
from documents import Order, Price

import qmgr


def create_till_app(system: str) -> qmgr.App:
    """Return the app of the till `system`."""
    app = qmgr.App(system)
    register_product_handlers(app)

    @app.incoming("price")
    def receive_price(message: qmgr.Message) -> None:
        price = msgspec.json.decode(message.body, type=Price)
        with open_transaction(system) as db:
            require_product(db, price.sku)
            if mark_applied(db, message):
                db.execute("UPDATE products SET cents = :cents WHERE sku = :sku", cents=price.cents, sku=price.sku)

    @app.outgoing("Order")
    def send_order(registration: qmgr.Message) -> qmgr.Publication | None:
        with open_transaction(system) as db:
            row = db.execute("SELECT * FROM orders WHERE number = :number", number=registration.body.decode()).first()
        if row is None:
            return None
        order = Order(*row)
        return qmgr.Publication("order", msgspec.json.encode(order), dedupe_key=order.number)

    return app


till1, till2, till3 = create_till_app("till1"), create_till_app("till2"), create_till_app("till3")
