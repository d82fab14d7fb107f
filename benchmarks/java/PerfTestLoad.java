import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.perf.MulticastParams;
import com.rabbitmq.perf.MulticastSet;
import com.rabbitmq.perf.metrics.PerformanceMetrics;
import java.time.Duration;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;

/**
 * Runs RabbitMQ's PerfTest repeatedly in one JVM, so that no run includes its start or its compilation.
 *
 * <p>The arguments are HOST PORT USER PASSWORD QUEUE. Each line of input is one run: PRODUCERS MESSAGES_PER_PRODUCER
 * MAX_UNCONFIRMED ACK_INTERVAL, which are PerfTest's options -x, -C, -c and -A. The other options are
 * {@code -s 1024 -f persistent -q 2000 --predeclared -u QUEUE}. The program answers with a line "seconds" and the time
 * from the first publish until every message is confirmed and received. After an error it exits with status 1.
 */
public class PerfTestLoad {
    static final int STALL_TIMEOUT_SECONDS = 60;

    public static void main(String[] arguments) {
        String uri = "amqp://%s:%s@%s:%s".formatted(arguments[2], arguments[3], arguments[0], arguments[1]);
        try {
            for (Scanner input = new Scanner(System.in); input.hasNextInt(); ) {
                MulticastParams params = new MulticastParams();
                int producerCount = input.nextInt();
                int messagesPerProducer = input.nextInt();
                params.setProducerCount(producerCount);
                params.setProducerMsgCount(messagesPerProducer);
                params.setConsumerMsgCount(producerCount * messagesPerProducer);
                params.setConfirm(input.nextInt());
                params.setMultiAckEvery(input.nextInt());
                params.setConsumerPrefetch(2000);
                params.setMinMsgSize(1024);
                params.setFlags(List.of("persistent"));
                params.setPredeclared(true);
                params.setQueueNames(List.of(arguments[4]));
                params.setRoutingKey("benchmark");
                Run run = new Run(producerCount + 1, producerCount * messagesPerProducer);
                System.out.println("seconds " + run.measureSeconds(uri, params));
            }
        } catch (Throwable error) {
            error.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    /** Counts the messages of one run, and ends the run when all are confirmed, received and acknowledged. */
    static class Run implements PerformanceMetrics, MulticastSet.CompletionHandler {
        final long messageCount;
        final CountDownLatch runningAgents;
        final CountDownLatch unfinishedCounts = new CountDownLatch(2);
        final AtomicLong publishedCount = new AtomicLong();
        final AtomicLong confirmedCount = new AtomicLong();
        final AtomicLong receivedCount = new AtomicLong();
        final AtomicLong rejectedCount = new AtomicLong();
        volatile long startNanos;
        volatile long endNanos;

        Run(int agentCount, long messageCount) {
            this.runningAgents = new CountDownLatch(agentCount);
            this.messageCount = messageCount;
        }

        double measureSeconds(String uri, MulticastParams params) throws Exception {
            ConnectionFactory factory = new ConnectionFactory();
            factory.setUri(uri);
            factory.setAutomaticRecoveryEnabled(false);
            factory.setRequestedHeartbeat(0);
            new MulticastSet(this, factory, params, "benchmark", List.of(uri), this).run();
            if (confirmedCount.get() != messageCount || receivedCount.get() != messageCount) {
                throw new IllegalStateException(
                        "Expected %d messages: published=%s, confirmed=%s, rejected=%s, received=%s".formatted(
                                messageCount, publishedCount, confirmedCount, rejectedCount, receivedCount));
            }
            return (endNanos - startNanos) / 1e9;
        }

        @Override
        public void waitForCompletion() throws InterruptedException {
            long previousCount = -1;
            while (rejectedCount.get() == 0 && receivedCount.get() != previousCount) {
                previousCount = receivedCount.get();
                if (unfinishedCounts.await(STALL_TIMEOUT_SECONDS, TimeUnit.SECONDS)) {
                    runningAgents.await(STALL_TIMEOUT_SECONDS, TimeUnit.SECONDS);
                    return;
                }
            }
        }

        @Override
        public void countDown(String reason) {
            runningAgents.countDown();
        }

        @Override
        public void published() {
            if (publishedCount.getAndIncrement() == 0) {
                startNanos = System.nanoTime();
            }
        }

        @Override
        public void confirmed(int count, long[] latencies) {
            addCount(confirmedCount, count);
        }

        @Override
        public void received(long latency) {
            addCount(receivedCount, 1);
        }

        void addCount(AtomicLong counter, int count) {
            if (count > 0 && counter.addAndGet(count) == messageCount) {
                endNanos = System.nanoTime();
                unfinishedCounts.countDown();
            }
        }

        @Override
        public void nacked(int count) {
            rejectedCount.addAndGet(count);
        }

        @Override
        public void returned() {
            rejectedCount.incrementAndGet();
        }

        @Override
        public Duration interval() {
            return Duration.ofSeconds(1);
        }

        @Override
        public void start() {}

        @Override
        public void resetGlobals() {}
    }
}
