"""Maps each built-in request type to its handler. Every protocol dispatches through this table."""

from typing import Final

from qmgr.api import messaging, operating
from qmgr.api.incidents import ClearIncident, ListIncidents
from qmgr.broker.context import HandlerTable
from qmgr.handlers import (
    browse,
    channel_admin,
    channel_reports,
    gets,
    id_map,
    incidents,
    message_admin,
    puts,
    settlement,
    status,
    trace,
    uploads,
)

HANDLERS: Final[HandlerTable] = {
    messaging.Hello: status.get_welcome,
    messaging.Upload: uploads.upload_chunk,
    messaging.Put: puts.put_messages,
    messaging.Get: gets.get_messages,
    messaging.GetMatching: gets.get_messages,
    messaging.GetAnswer: gets.get_reply,
    messaging.ReadBody: settlement.read_body,
    messaging.Settle: settlement.settle_messages,
    messaging.Transaction: settlement.commit_transaction,
    messaging.Extend: settlement.extend_leases,
    messaging.LookUpId: id_map.get_local_id,
    messaging.MapId: id_map.set_local_id,
    operating.GetStatus: status.get_status,
    operating.ListQueues: status.list_queues,
    operating.ListChannels: channel_reports.list_channels,
    operating.ShowChannels: channel_reports.show_channels,
    operating.StartChannels: channel_admin.start_channels,
    operating.StopChannels: channel_admin.stop_channels,
    operating.ResetChannels: channel_admin.reset_channels,
    operating.PingChannels: channel_admin.ping_channels,
    operating.ReplayChannels: channel_admin.replay_channels,
    operating.ListMessages: browse.list_messages,
    operating.ListMatchingMessages: browse.list_messages,
    operating.ShowMessage: browse.show_message,
    operating.ChangeMessages: message_admin.change_messages,
    operating.ChangeCopies: message_admin.change_messages,
    ListIncidents: incidents.list_incidents,
    ClearIncident: incidents.clear_incident,
    operating.Trace: trace.trace_message,
}
