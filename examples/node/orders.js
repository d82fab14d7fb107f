// Publishes three orders to the queue ORDERS with confirms, and consumes them. It needs `npm install amqplib`.
//
//   qmgr token create web --system erp --put ORDERS --get ORDERS
//   AMQP_URL=amqp://web:TOKEN@127.0.0.1:5672 node orders.js

const amqp = require("amqplib");

const QUEUE = "ORDERS";
const ORDERS = [
  { number: 1, item: "tea" },
  { number: 2, item: "bread" },
  { number: 3, item: "milk" },
];

async function publishOrders(connection) {
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue(QUEUE, { durable: true });
  for (const order of ORDERS) {
    channel.sendToQueue(QUEUE, Buffer.from(JSON.stringify(order)), {
      contentType: "application/json",
      // Optional: with a dedupe key, an order that is resent after a lost confirm is stored once.
      headers: { qmgr_dedupe_key: `order-${order.number}` },
    });
  }
  await channel.waitForConfirms();
  await channel.close();
}

async function consumeOrders(connection) {
  const channel = await connection.createChannel();
  await channel.prefetch(100);
  let remainingCount = ORDERS.length;
  await new Promise((resolve, reject) => {
    const handleMessage = (message) => {
      const order = JSON.parse(message.content);
      console.log(`order ${order.number}: ${order.item}`);
      channel.ack(message);
      if (--remainingCount === 0) resolve();
    };
    channel.consume(QUEUE, handleMessage).catch(reject);
  });
  await channel.close();
}

async function main() {
  if (!process.env.AMQP_URL) throw new Error("AMQP_URL is not set");
  const connection = await amqp.connect(process.env.AMQP_URL);
  await publishOrders(connection);
  await consumeOrders(connection);
  await connection.close();
}

main();
