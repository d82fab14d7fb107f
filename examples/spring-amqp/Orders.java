import java.util.Objects;
import java.util.concurrent.TimeUnit;
import org.springframework.amqp.AmqpRejectAndDontRequeueException;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.Declarables;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.core.TopicExchange;
import org.springframework.amqp.rabbit.annotation.EnableRabbit;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.config.SimpleRabbitListenerContainerFactory;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;

/**
 * A Spring AMQP application with nothing particular to qmgr: a listener, a confirmed publish, a request with a reply,
 * and a dead-letter queue. It needs spring-rabbit on the class path.
 *
 * <pre>qmgr token create shop --system erp --declare 'shop.*'
 * AMQP_URL=amqp://shop:TOKEN@127.0.0.1:5672 java -cp 'lib/*' Orders.java</pre>
 */
@Configuration(proxyBeanMethods = false)
@EnableRabbit
public class Orders {
    private static final long TIMEOUT_MILLIS = 60_000;

    public static void main(String[] arguments) throws Exception {
        try (var context = new AnnotationConfigApplicationContext(Orders.class)) {
            var template = context.getBean(RabbitTemplate.class);
            System.out.println("reply: " + template.convertSendAndReceive("shop.events", "order.new", "2 x tea"));

            var correlation = new CorrelationData();
            template.convertAndSend("shop.events", "order.new", "0 x tea", correlation);
            System.out.println("confirmed: " + correlation.getFuture().get(TIMEOUT_MILLIS, TimeUnit.MILLISECONDS).ack());
            System.out.println("rejected: " + template.receiveAndConvert("shop.rejected", TIMEOUT_MILLIS));
        }
    }

    @RabbitListener(queues = "shop.orders")
    public String handleOrder(String order) {
        if (order.startsWith("0 ")) {
            throw new AmqpRejectAndDontRequeueException("The quantity must be positive: " + order);
        }
        return "accepted " + order;
    }

    @Bean
    CachingConnectionFactory connectionFactory() {
        var factory = new CachingConnectionFactory();
        factory.setUri(Objects.requireNonNull(System.getenv("AMQP_URL"), "AMQP_URL is not set"));
        factory.setPublisherConfirmType(CachingConnectionFactory.ConfirmType.CORRELATED);
        return factory;
    }

    @Bean
    SimpleRabbitListenerContainerFactory rabbitListenerContainerFactory(CachingConnectionFactory connectionFactory) {
        var factory = new SimpleRabbitListenerContainerFactory();
        factory.setConnectionFactory(connectionFactory);
        return factory;
    }

    @Bean
    RabbitTemplate template(CachingConnectionFactory connectionFactory) {
        var template = new RabbitTemplate(connectionFactory);
        template.setReplyTimeout(TIMEOUT_MILLIS);
        return template;
    }

    @Bean
    RabbitAdmin admin(CachingConnectionFactory connectionFactory) {
        return new RabbitAdmin(connectionFactory);
    }

    @Bean
    Declarables declarables() {
        var events = new TopicExchange("shop.events");
        Queue orders =
                QueueBuilder.durable("shop.orders").deadLetterExchange("").deadLetterRoutingKey("shop.rejected").build();
        return new Declarables(
                events, orders, new Queue("shop.rejected"), BindingBuilder.bind(orders).to(events).with("order.*"));
    }
}
