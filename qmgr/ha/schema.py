"""The tables in which nodes keep their leases, logs and snapshots. The first instance creates them."""

from typing import Final

#: The lock makes instances that start together take turns. A later release may only add columns that have defaults.
CREATE_TABLES: Final = """
DO $$ BEGIN
IF to_regclass('qmgr_snapshot_blocks') IS NULL THEN
    PERFORM pg_advisory_xact_lock(hashtext('qmgr schema'));
    CREATE TABLE IF NOT EXISTS qmgr_nodes (
        node text PRIMARY KEY,
        store_id bigint,
        head_number bigint NOT NULL DEFAULT 0,
        head_run bigint NOT NULL DEFAULT 0,
        log_bytes bigint NOT NULL DEFAULT 0,
        snapshot_id bigint,
        holder text,
        holder_pid integer,
        lease_token bigint,
        lease_seconds double precision NOT NULL DEFAULT 0,
        renewed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        successor text,
        successor_until timestamptz,
        verified_timeline text NOT NULL,
        loss_cause text
    ) WITH (fillfactor = 10);
    CREATE TABLE IF NOT EXISTS qmgr_log (
        node text,
        number bigint,
        run bigint NOT NULL,
        previous_number bigint NOT NULL,
        previous_run bigint NOT NULL,
        written_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        checksum bytea NOT NULL,
        payload bytea NOT NULL,
        PRIMARY KEY (node, number)
    );
    ALTER TABLE qmgr_log ALTER payload SET STORAGE EXTERNAL;
    CREATE TABLE IF NOT EXISTS qmgr_instances (
        node text,
        name text,
        report jsonb NOT NULL,
        number bigint,
        reported_at timestamptz NOT NULL,
        PRIMARY KEY (node, name)
    );
    CREATE TABLE IF NOT EXISTS qmgr_snapshots (
        id bigint PRIMARY KEY,
        node text NOT NULL,
        instance text NOT NULL,
        purpose text NOT NULL,
        number bigint NOT NULL,
        run bigint NOT NULL,
        size_bytes bigint,
        checksum bytea,
        updated_at timestamptz NOT NULL DEFAULT clock_timestamp()
    );
    CREATE TABLE IF NOT EXISTS qmgr_snapshot_blocks (
        snapshot_id bigint REFERENCES qmgr_snapshots ON DELETE CASCADE,
        block_index integer,
        content bytea NOT NULL,
        PRIMARY KEY (snapshot_id, block_index)
    );
    ALTER TABLE qmgr_snapshot_blocks ALTER content SET STORAGE EXTERNAL;
END IF;
END $$
"""
