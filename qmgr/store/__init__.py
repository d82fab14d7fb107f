"""The durable state of a node, and the only package that uses LMDB.

`store.Store` is the entry point. It combines message content (`blobs`), entries (`subqueues`), the id index
(`batch_index`) and capacity accounting (`capacity`) on one `database.Database`, so that they commit atomically.
"""
