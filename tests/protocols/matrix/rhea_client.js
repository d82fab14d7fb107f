// Usage: rhea_client.js send|receive LOGIN_JSON ADDRESS_JSON ARGUMENT
// `send` sends the message in the JSON ARGUMENT to each address. `receive` prints ARGUMENT messages of one address.

const rhea = require("rhea");

const [mode, loginJson, addressJson, argument] = process.argv.slice(2);
const { host, port, user, password } = JSON.parse(loginJson);
const addresses = JSON.parse(addressJson);
const connection = rhea.connect({ host, port, username: user, password, reconnect: false });

function buildMessage(fields) {
  const { properties } = fields;
  return {
    durable: true,
    priority: fields.priority,
    message_id: properties.message_id,
    user_id: Buffer.from(properties.user_id),
    subject: properties.type,
    reply_to: fields.reply_to,
    correlation_id: fields.correlation_id,
    content_type: properties.content_type,
    content_encoding: properties.content_encoding,
    creation_time: new Date(properties.timestamp),
    group_id: fields.key,
    message_annotations: { "x-opt-app-id": properties.app_id },
    application_properties: { ...fields.headers, qmgr_dedupe_key: fields.dedupe_key },
    body: rhea.message.data_section(Buffer.from(fields.body_base64, "base64")),
  };
}

function describeMessage(message) {
  const { qmgr_dedupe_key, ...headers } = message.application_properties;
  return {
    body_base64: message.body.content.toString("base64"),
    headers,
    priority: message.priority,
    key: message.group_id,
    dedupe_key: qmgr_dedupe_key,
    correlation_id: message.correlation_id,
    reply_to: message.reply_to,
    properties: {
      content_type: message.content_type,
      content_encoding: message.content_encoding,
      message_id: message.message_id,
      type: message.subject,
      timestamp: message.creation_time.toISOString().replace(".000", ""),
      app_id: message.message_annotations["x-opt-app-id"],
      user_id: message.user_id.toString(),
    },
  };
}

let remainingCount = mode === "send" ? addresses.length : Number(argument);

function countCompletion() {
  // The close waits for the next tick, so that it follows the disposition of the last message.
  if (--remainingCount === 0) setImmediate(() => connection.close());
}

connection.on("accepted", countCompletion);
connection.on("rejected", ({ delivery }) => {
  throw new Error(`The node rejected a message: ${JSON.stringify(delivery.remote_state)}`);
});
connection.on("message", ({ message }) => {
  console.log(JSON.stringify(describeMessage(message)));
  countCompletion();
});
connection.on("disconnected", () => {
  if (remainingCount) throw new Error(`The connection closed with ${remainingCount} messages remaining.`);
});

for (const address of addresses) {
  if (mode === "receive") connection.open_receiver(address);
  else connection.open_sender(address).once("sendable", ({ sender }) => sender.send(buildMessage(JSON.parse(argument))));
}
