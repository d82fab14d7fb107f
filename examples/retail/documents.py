"""The message bodies, which are encoded as JSON. qmgr itself never parses a body."""

import msgspec


class Product(msgspec.Struct):
    sku: str
    name: str


class Price(msgspec.Struct):
    sku: str
    cents: int


class Order(msgspec.Struct):
    number: str
    sku: str
    quantity: int
