"""The queues of a node, built on the store.

`registry` owns the `local` and `transmission` queues, and gives each a `context`. A local queue uses `leases` and
`dispatch`, which uses `ready_refs`, `key_locks`, `run_selection` and `held_runs`; a transmission queue uses
`send_subqueue` and `reconciliation`. Messages from peers enter through `inbound` and `admission`, and every entry is
written by `enqueue`. Background tasks that use the registry do `expiry`, `retention`, `rerouting` and `resends`.
"""
