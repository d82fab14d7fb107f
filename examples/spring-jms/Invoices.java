import jakarta.jms.ConnectionFactory;
import java.util.Objects;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.jms.annotation.EnableJms;
import org.springframework.jms.annotation.JmsListener;
import org.springframework.jms.config.DefaultJmsListenerContainerFactory;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.messaging.handler.annotation.SendTo;

/**
 * A Spring JMS application with nothing particular to qmgr. It sends an order, and a listener turns that into an
 * invoice in one transaction. It needs spring-jms, spring-context and qpid-jms-client on the class path.
 *
 * <pre>JMS_URL=amqp://127.0.0.1:5672 JMS_USER=billing JMS_PASSWORD=TOKEN java -cp 'lib/*' Invoices.java</pre>
 */
@Configuration(proxyBeanMethods = false)
@EnableJms
public class Invoices {
    private static final long TIMEOUT_MILLIS = 60_000;

    public static void main(String[] arguments) {
        try (var context = new AnnotationConfigApplicationContext(Invoices.class)) {
            var template = new JmsTemplate(context.getBean(ConnectionFactory.class));
            template.setReceiveTimeout(TIMEOUT_MILLIS);
            template.convertAndSend("ORDERS", "2 x tea");
            System.out.println(template.receiveAndConvert("INVOICES"));
        }
    }

    @JmsListener(destination = "ORDERS")
    @SendTo("INVOICES")
    public String createInvoice(String order) {
        return "invoice for " + order;
    }

    @Bean
    ConnectionFactory connectionFactory() {
        return new JmsConnectionFactory(getSetting("JMS_USER"), getSetting("JMS_PASSWORD"), getSetting("JMS_URL"));
    }

    @Bean
    DefaultJmsListenerContainerFactory jmsListenerContainerFactory(ConnectionFactory connectionFactory) {
        var factory = new DefaultJmsListenerContainerFactory();
        factory.setConnectionFactory(connectionFactory);
        factory.setSessionTransacted(true);
        return factory;
    }

    private static String getSetting(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set");
    }
}
