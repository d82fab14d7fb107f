"""The quota and the eviction order that every listener shares."""

from qmgr.server.quotas import EvictionPool, Quota


def acquire_all(quota, owner):
    while quota.try_acquire(owner):
        pass
    return quota.get_usage(owner)


def test_large_owners_cannot_acquire_reserved_capacity():
    quota = Quota("connections", 1000, reserved=100, guaranteed=5)
    usages = [acquire_all(quota, str(index)) for index in range(24)]
    assert usages[:3] == [600, 200, 66]
    assert min(usages) == 5
    for index, usage in enumerate(usages):
        quota.release(str(index), usage)
    assert (quota.total, acquire_all(quota, "next")) == (0, 600)


def test_capacity_is_never_exceeded():
    quota = Quota("connections", 10, reserved=10, guaranteed=4)
    assert [acquire_all(quota, owner) for owner in "abcd"] == [4, 4, 2, 0]


def test_eviction_selects_oldest_connection_of_largest_owner():
    pool = EvictionPool(unauthenticated_allowance=2)
    pool.add("idle token", "erp", authenticated=True)
    pool.add("handshake", "host 1", authenticated=False)
    for index in range(5):
        pool.add(f"busy token {index}", "crm", authenticated=True)
    assert pool.select_victim() == "busy token 0"
    for index in range(2):
        pool.add(f"flood {index}", "host 2", authenticated=False)
    assert pool.select_victim() == "flood 0"
    for connection in list(pool):
        pool.discard(connection)
    assert pool.select_victim() is None
