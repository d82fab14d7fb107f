# The setup for docs/how-to/runbook.md: a manager with a dead letter, and a managed node with a failed message.
qmgr init
cat >> qmgr.toml <<'END'
[nodes.SHOP1.queues.PRICES]
[classes.price]
END
sed -i 's/^\[nodes.SHOP1\]$/&\nmax_message_size = "1KiB"/' qmgr.toml
export QMGR_NODE=HQ
qmgr run 2> hq.log &
qmgr -n SHOP1 run 2> shop1.log &
qmgr status --wait 30
qmgr -n SHOP1 status --wait 30
head -c 2000 /dev/zero | qmgr put PRICES@SHOP1
qmgr put PRICES@SHOP1 tea
python - <<'END'
import qmgr

with qmgr.connect(node="SHOP1") as shop:
    shop.fail(shop.get("PRICES", wait=60)[0], "no such product")
END
