import jakarta.jms.BytesMessage;
import jakarta.jms.CompletionListener;
import jakarta.jms.Connection;
import jakarta.jms.ConnectionFactory;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorCompletionService;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * Sends persistent messages of 1 KiB with Qpid JMS, while one consumer checks their order and every byte.
 *
 * <p>The arguments are HOST PORT USER PASSWORD QUEUE. Each line of input is one run: SENDERS MESSAGES_PER_SENDER
 * MAX_UNCONFIRMED TRANSACTION_SIZE. Each sender has its own connection. Sends are asynchronous if MAX_UNCONFIRMED is
 * above 1. If TRANSACTION_SIZE is not 0, the senders and the consumer commit after that many messages, and otherwise
 * the consumer acknowledges after every 250. The program answers with a line "seconds" and the time from the first send
 * until every message is confirmed and received. After an error it exits with status 1.
 */
public class JmsLoad {
    static final int BODY_SIZE = 1024;
    static final int HEADER_SIZE = 8;
    static final int ACK_INTERVAL = 250;
    static final long STALL_TIMEOUT_MILLIS = 60_000;
    static final byte[] RANDOM_BYTES = new byte[(1 << 20) + BODY_SIZE];

    public static void main(String[] arguments) {
        new Random(0).nextBytes(RANDOM_BYTES);
        // By default a waiting thread spins, which takes CPU time from a server on the same machine.
        String uri = "amqp://%s:%s?provider.futureType=conservative".formatted(arguments[0], arguments[1]);
        ConnectionFactory factory = new JmsConnectionFactory(arguments[2], arguments[3], uri);
        try {
            for (Scanner input = new Scanner(System.in); input.hasNextInt(); ) {
                Run run = new Run(arguments[4], input.nextInt(), input.nextInt(), input.nextInt(), input.nextInt());
                System.out.println("seconds " + run.measureSeconds(factory));
            }
        } catch (Throwable error) {
            exitWithError(error);
        }
        System.exit(0);
    }

    static void exitWithError(Throwable error) {
        error.printStackTrace();
        System.exit(1);
    }

    /** Returns the sender's index and the sequence number, followed by random bytes that those two select. */
    static byte[] buildBody(int senderIndex, int sequenceNumber) {
        int offset = (senderIndex * 7919 + sequenceNumber * 1031) & 0xFFFFF;
        ByteBuffer body = ByteBuffer.allocate(BODY_SIZE).putInt(senderIndex).putInt(sequenceNumber);
        return body.put(RANDOM_BYTES, offset, BODY_SIZE - HEADER_SIZE).array();
    }

    record Run(String queue, int senderCount, int messagesPerSender, int maxUnconfirmed, int transactionSize) {
        double measureSeconds(ConnectionFactory factory) throws Exception {
            List<Connection> connections = new ArrayList<>();
            List<Callable<Void>> tasks = new ArrayList<>();
            Session consumerSession = openSession(factory, connections);
            MessageConsumer consumer = consumerSession.createConsumer(consumerSession.createQueue(queue));
            tasks.add(() -> receiveMessages(consumerSession, consumer));
            for (int index = 0; index < senderCount; index++) {
                int senderIndex = index;
                Session session = openSession(factory, connections);
                MessageProducer producer = session.createProducer(session.createQueue(queue));
                producer.setDeliveryMode(DeliveryMode.PERSISTENT);
                tasks.add(() -> sendMessages(session, producer, senderIndex));
            }
            ExecutorService executor = Executors.newCachedThreadPool();
            ExecutorCompletionService<Void> results = new ExecutorCompletionService<>(executor);
            long startNanos = System.nanoTime();
            tasks.forEach(results::submit);
            for (int index = 0; index < tasks.size(); index++) {
                results.take().get();
            }
            double seconds = (System.nanoTime() - startNanos) / 1e9;
            executor.shutdown();
            if (consumer.receiveNoWait() != null) {
                throw new IllegalStateException("A message arrived after the last one that was sent.");
            }
            for (Connection connection : connections) {
                connection.close();
            }
            return seconds;
        }

        Session openSession(ConnectionFactory factory, List<Connection> connections) throws JMSException {
            Connection connection = factory.createConnection();
            connections.add(connection);
            connection.setExceptionListener(JmsLoad::exitWithError);
            connection.start();
            return connection.createSession(transactionSize > 0 ? Session.SESSION_TRANSACTED : Session.CLIENT_ACKNOWLEDGE);
        }

        Void sendMessages(Session session, MessageProducer producer, int senderIndex) throws Exception {
            Semaphore window = new Semaphore(maxUnconfirmed);
            CompletionListener listener = new CompletionListener() {
                @Override
                public void onCompletion(Message message) {
                    window.release();
                }

                @Override
                public void onException(Message message, Exception error) {
                    exitWithError(error);
                }
            };
            for (int sequenceNumber = 0; sequenceNumber < messagesPerSender; sequenceNumber++) {
                BytesMessage message = session.createBytesMessage();
                message.writeBytes(buildBody(senderIndex, sequenceNumber));
                if (maxUnconfirmed > 1) {
                    window.acquire();
                    producer.send(message, listener);
                } else {
                    producer.send(message);
                }
                commitIfDue(session, sequenceNumber + 1, messagesPerSender);
            }
            window.acquire(maxUnconfirmed);
            return null;
        }

        Void receiveMessages(Session session, MessageConsumer consumer) throws JMSException {
            int[] nextSequenceNumbers = new int[senderCount];
            int messageCount = senderCount * messagesPerSender;
            for (int receivedCount = 0; receivedCount < messageCount; receivedCount++) {
                Message message = consumer.receive(STALL_TIMEOUT_MILLIS);
                if (message == null) {
                    throw new IllegalStateException("Received %d of %d messages.".formatted(receivedCount, messageCount));
                }
                byte[] body = message.getBody(byte[].class);
                ByteBuffer header = ByteBuffer.wrap(body);
                int senderIndex = header.getInt();
                int expectedNumber = nextSequenceNumbers[senderIndex]++;
                if (!Arrays.equals(body, buildBody(senderIndex, expectedNumber))) {
                    throw new IllegalStateException("Expected the body of message %d of sender %d; its number is %d."
                            .formatted(expectedNumber, senderIndex, header.getInt()));
                }
                commitIfDue(session, receivedCount + 1, messageCount);
                if (transactionSize == 0 && (messageCount - receivedCount - 1) % ACK_INTERVAL == 0) {
                    message.acknowledge();
                }
            }
            return null;
        }

        void commitIfDue(Session session, int processedCount, int totalCount) throws JMSException {
            if (transactionSize > 0 && (processedCount % transactionSize == 0 || processedCount == totalCount)) {
                session.commit();
            }
        }
    }
}
