import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.springframework.amqp.core.AnonymousQueue;
import org.springframework.amqp.core.MessageListener;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.DirectMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;

/** Uses the features of spring-rabbit that the example does not, and prints one line for each. */
public class SpringFeatures {
    public static void main(String[] arguments) throws Exception {
        var factory = new CachingConnectionFactory();
        factory.setUri(arguments[0]);
        factory.setPublisherReturns(true);
        var admin = new RabbitAdmin(factory);
        var template = new RabbitTemplate(factory);
        var bodies = new LinkedBlockingQueue<String>();
        MessageListener listener = message -> bodies.add(new String(message.getBody()));

        System.out.println("missing queue: " + admin.getQueueInfo("spring.missing"));

        var anonymousQueue = new AnonymousQueue();
        admin.declareQueue(anonymousQueue);
        var directContainer = new DirectMessageListenerContainer(factory);
        directContainer.setQueues(anonymousQueue);
        directContainer.setMessageListener(listener);
        directContainer.start();
        template.convertAndSend(anonymousQueue.getName(), "hello");
        System.out.println("anonymous queue: " + takeBodies(bodies, 1));
        directContainer.stop();

        template.setMandatory(true);
        template.setReturnsCallback(returned -> bodies.add(returned.getReplyText()));
        template.convertAndSend("amq.direct", "nobody", "unroutable");
        System.out.println("return: " + takeBodies(bodies, 1));

        admin.declareQueue(new Queue("spring.input"));
        admin.declareQueue(new Queue("spring.output"));
        var transactedTemplate = new RabbitTemplate(factory);
        transactedTemplate.setChannelTransacted(true);
        var transactedContainer = new SimpleMessageListenerContainer(factory);
        transactedContainer.setQueueNames("spring.input");
        transactedContainer.setChannelTransacted(true);
        transactedContainer.setMessageListener(message -> {
            boolean isRedelivered = message.getMessageProperties().isRedelivered();
            transactedTemplate.convertAndSend("spring.output", isRedelivered ? "committed" : "rolled back");
            if (!isRedelivered) {
                throw new IllegalStateException("The first attempt fails.");
            }
        });
        transactedContainer.start();
        transactedTemplate.convertAndSend("spring.input", "order");
        System.out.println("transaction: " + template.receiveAndConvert("spring.output", 60_000));
        transactedContainer.stop();
        System.out.println("get: " + template.receive("spring.input") + " " + template.receive("spring.output"));

        for (int index = 0; index < 10; index++) {
            transactedTemplate.convertAndSend("spring.input", String.valueOf(index));
        }
        var batchContainer = new SimpleMessageListenerContainer(factory);
        batchContainer.setQueueNames("spring.input");
        batchContainer.setBatchSize(5);
        batchContainer.setMessageListener(listener);
        batchContainer.start();
        System.out.println("multiple ack: " + takeBodies(bodies, 10));
        batchContainer.stop();
        factory.destroy();
        // The scheduler threads of the containers would keep the JVM running for another minute.
        System.exit(0);
    }

    private static List<String> takeBodies(LinkedBlockingQueue<String> bodies, int count) throws InterruptedException {
        var items = new ArrayList<String>();
        while (items.size() < count) {
            items.add(bodies.poll(60, TimeUnit.SECONDS));
        }
        return items;
    }
}
