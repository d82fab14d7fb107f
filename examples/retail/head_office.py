"""The head office's handlers: qmgr work head_office"""

import msgspec
from catalogue import register_product_handlers
from database import mark_applied, open_transaction, require_product
from documents import Order, Price

import qmgr

app = qmgr.App("erp")
register_product_handlers(app)


@app.outgoing("Price")
def send_price(registration: qmgr.Message) -> qmgr.Publication | None:
    with open_transaction(app.system) as db:
        row = db.execute("SELECT sku, cents FROM products WHERE sku = :sku", sku=registration.body.decode()).first()
    if row is None:
        return None
    price = Price(*row)
    return qmgr.Publication("price", msgspec.json.encode(price), key=f"price {price.sku}")


@app.incoming("order")
def receive_order(message: qmgr.Message) -> None:
    order = msgspec.json.decode(message.body, type=Order)
    if order.quantity > 1000:
        raise ValueError(f"{order.quantity} of {order.sku} is more than a shop can sell")
    with open_transaction(app.system) as db:
        require_product(db, order.sku)
        if mark_applied(db, message):
            values = msgspec.structs.asdict(order)
            db.execute("INSERT INTO orders VALUES (:number, :sku, :quantity)", **values)
            db.execute(
                "INSERT INTO sold VALUES (:sku, :quantity) "
                "ON CONFLICT (sku) DO UPDATE SET quantity = sold.quantity + excluded.quantity",
                **values,
            )
