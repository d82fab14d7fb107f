// Runs each scenario against a node, and prints "RESULT name outcome" for it. The node has a queue named for each.
// Arguments: the host, the port, a user and a password.
'use strict';
const assert = require('node:assert/strict');
const crypto = require('node:crypto');
const { on, once } = require('node:events');
const rhea = require('rhea');

const [host, port, username, password] = process.argv.slice(2);
const TIMEOUT_MS = 30000;

function connect(options = {}) {
  const container = rhea.create_container();
  return container.connect({ host, port: Number(port), username, password, reconnect: false, ...options });
}

async function waitForEvent(emitter, name) {
  const [context] = await once(emitter, name, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return context;
}

async function openSender(connection, options) {
  const sender = connection.open_sender(options);
  await waitForEvent(sender, 'sendable');
  return sender;
}

async function sendMessages(sender, messages) {
  for (const message of messages) {
    sender.send(message);
    await waitForEvent(sender, 'accepted');
  }
}

// Returns the receiver, with a method `receive` that returns the context of its next message.
async function openReceiver(connection, options) {
  const receiver = connection.open_receiver(options);
  const events = on(receiver, 'message', { signal: AbortSignal.timeout(TIMEOUT_MS) });
  receiver.receive = async () => (await events.next()).value[0];
  await waitForEvent(receiver, 'receiver_open');
  return receiver;
}

const scenarios = {
  async testAllSections(connection, queue) {
    const message = {
      durable: true,
      priority: 6,
      message_annotations: { 'x-opt-route': 'north' },
      message_id: 42,
      correlation_id: 'request-1',
      subject: 'заказ',
      reply_to: 'REPLIES',
      content_type: 'application/json',
      group_id: 'customer-7',
      application_properties: { shop: 7, ratio: 0.5, name: 'Магазин' },
      body: { items: [1, 'two', null] },
      footer: { 'x-opt-signature': 'abc' },
    };
    await sendMessages(await openSender(connection, queue), [message]);
    const received = (await (await openReceiver(connection, queue)).receive()).message;
    for (const [name, value] of Object.entries(message)) assert.deepEqual(received[name], value, name);
  },

  async testMultiFrameMessage(connection, queue) {
    const content = crypto.randomBytes(3_000_000);
    await sendMessages(await openSender(connection, queue), [{ body: rhea.message.data_section(content) }]);
    const smallFrameConnection = connect({ max_frame_size: 4096 });
    const { message } = await (await openReceiver(smallFrameConnection, queue)).receive();
    assert.ok(content.equals(message.body.content));
    smallFrameConnection.close();
  },

  async testManyMessagesInOrder(connection, queue) {
    const count = 6000;
    const sender = connection.open_sender(queue);
    let sentCount = 0;
    sender.on('sendable', () => {
      while (sentCount < count && sender.sendable()) sender.send({ body: sentCount++ });
    });
    const receiver = await openReceiver(connection, queue);
    for (let index = 0; index < count; index++) assert.equal((await receiver.receive()).message.body, index);
  },

  async testOutcomes(connection, queue) {
    await sendMessages(await openSender(connection, queue), [{ body: 'a' }]);
    const receiver = await openReceiver(connection, { source: queue, autoaccept: false });
    (await receiver.receive()).delivery.release();
    const released = await receiver.receive();
    assert.ok(!released.message.delivery_count);
    released.delivery.modified({ delivery_failed: true });
    const modified = await receiver.receive();
    assert.equal(modified.message.delivery_count, 1);
    modified.delivery.reject({ condition: 'app:invalid', description: 'The order has no items.' });
    receiver.close();
    await waitForEvent(receiver, 'receiver_close');
  },

  async testCreditAndDrain(connection, queue) {
    await sendMessages(await openSender(connection, queue), [{ body: 'a' }, { body: 'b' }]);
    const receiver = await openReceiver(connection, { source: queue, credit_window: 0 });
    receiver.add_credit(1);
    assert.equal((await receiver.receive()).message.body, 'a');
    receiver.add_credit(10);
    receiver.drain_credit();
    await waitForEvent(receiver, 'receiver_drained');
    assert.equal((await receiver.receive()).message.body, 'b');
    assert.equal(receiver.credit, 0);
  },

  async testDynamicReplyAddress(connection, queue) {
    const replyReceiver = await openReceiver(connection, { source: { dynamic: true } });
    await sendMessages(await openSender(connection, queue), [{ body: 'ping', reply_to: replyReceiver.source.address }]);
    const serverConnection = connect();
    const { message } = await (await openReceiver(serverConnection, queue)).receive();
    await sendMessages(await openSender(serverConnection, { target: {} }), [{ to: message.reply_to, body: 'pong' }]);
    assert.equal((await replyReceiver.receive()).message.body, 'pong');
    serverConnection.close();
  },

  async testSelector(connection, queue) {
    const messages = [1, 2].map((shop) => ({ body: shop, application_properties: { shop } }));
    await sendMessages(await openSender(connection, queue), messages);
    const receiver = await openReceiver(connection, { source: { address: queue, filter: rhea.filter.selector('shop = 2') } });
    assert.equal((await receiver.receive()).message.body, 2);
  },

  async testDurableSubscription(connection, queue) {
    const options = { name: 'audit', source: { address: `topic://${queue}`, durable: 2, expiry_policy: 'never' } };
    const receiver = await openReceiver(connection, { ...options });
    receiver.detach();
    // This attach follows the detach, so the subscription has no receiver when the message is sent.
    await sendMessages(await openSender(connection, `topic://${queue}`), [{ body: 'a' }]);
    const resumingConnection = connect({ container_id: connection.container.id });
    assert.equal((await (await openReceiver(resumingConnection, { ...options })).receive()).message.body, 'a');
    resumingConnection.close();
  },

  async testMissingQueue(connection) {
    const { sender } = await waitForEvent(connection.open_sender('MISSING'), 'sender_error');
    assert.equal(sender.error.condition, 'amqp:not-found');
    assert.match(sender.error.description, /MISSING/);
  },

  async testWrongPassword() {
    const connection = connect({ password: 'wrong' });
    connection.on('disconnected', () => {});
    const { error } = await waitForEvent(connection, 'connection_error');
    assert.equal(error.condition, 'amqp:unauthorized-access');
  },
};

async function main() {
  for (const [name, runScenario] of Object.entries(scenarios)) {
    const connection = connect();
    const outcome = await runScenario(connection, name).then(() => 'passed', (error) => JSON.stringify(error.stack));
    console.log(`RESULT ${name} ${outcome}`);
    connection.close();
    await waitForEvent(connection, 'connection_close');
  }
  process.exit(0);
}

main();
