import jakarta.jms.*;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * Usage: JmsRelay URL USER PASSWORD QUEUE SELECTOR COUNT. Receives COUNT messages that match SELECTOR, prints a line for
 * each, and replies to it. Then it sends a MapMessage to the last one's reply queue.
 */
public class JmsRelay {
    public static void main(String[] arguments) throws Exception {
        try (Connection connection = new JmsConnectionFactory(arguments[0]).createConnection(arguments[1], arguments[2])) {
            connection.start();
            Session session = connection.createSession();
            MessageConsumer consumer = session.createConsumer(session.createQueue(arguments[3]), arguments[4]);
            MessageProducer producer = session.createProducer(null);
            Destination replyQueue = null;
            for (int index = 0; index < Integer.parseInt(arguments[5]); index++) {
                Message request = consumer.receive(60_000);
                String body = request instanceof TextMessage textMessage
                        ? "text " + textMessage.getText()
                        : "bytes " + ((BytesMessage) request).getBodyLength();
                System.out.println(String.join("|", body, request.getJMSMessageID(), request.getJMSType(),
                        "" + request.getJMSTimestamp(), "" + request.getIntProperty("count"),
                        request.getStringProperty("JMSXGroupID")));
                TextMessage reply = session.createTextMessage("принято");
                reply.setJMSCorrelationID(request.getJMSMessageID());
                reply.setJMSType("receipt");
                reply.setLongProperty("total", 1L << 40);
                replyQueue = request.getJMSReplyTo();
                producer.send(replyQueue, reply);
            }
            MapMessage mapMessage = session.createMapMessage();
            mapMessage.setInt("count", 3);
            producer.send(replyQueue, mapMessage);
        }
    }
}
