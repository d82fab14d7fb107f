import jakarta.jms.*;
import java.lang.reflect.*;
import java.util.*;
import java.util.concurrent.*;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.springframework.jms.connection.CachingConnectionFactory;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.jms.listener.DefaultMessageListenerContainer;
import org.springframework.jms.listener.SessionAwareMessageListener;

/**
 * Runs each method whose name starts with "test" against a node, and prints "RESULT name outcome" for it. The node has
 * a queue named for each method, and one with the suffix "_out".
 *
 * Arguments: the URL, an operator's user and password, a system's user and password, and optionally method names.
 */
public class JmsScenarios {
    static final long TIMEOUT_MS = 30_000;
    static String[] arguments;

    final String name;
    final List<Connection> connections = new ArrayList<>();
    final Connection connection;
    final Session session;
    final jakarta.jms.Queue queue, outputQueue;
    final Topic topic;

    JmsScenarios(String name) throws JMSException {
        this.name = name;
        connection = connect("");
        session = connection.createSession();
        queue = session.createQueue(name);
        outputQueue = session.createQueue(name + "_out");
        topic = session.createTopic("topics." + name);
    }

    void testMessageTypes() throws Exception {
        var producer = session.createProducer(queue);
        var bytesMessage = session.createBytesMessage();
        bytesMessage.writeBytes(new byte[] {0, 1, -1});
        var mapMessage = session.createMapMessage();
        mapMessage.setLong("count", 7);
        var streamMessage = session.createStreamMessage();
        streamMessage.writeDouble(1.5);
        for (var message : List.of(session.createTextMessage("заказ"), bytesMessage, mapMessage, streamMessage,
                session.createObjectMessage(new UUID(1, 2)), session.createMessage(), session.createTextMessage())) {
            producer.send(message);
        }
        var consumer = session.createConsumer(queue);
        assertEqual("заказ", ((TextMessage) receive(consumer)).getText());
        assertEqual("[0, 1, -1]", Arrays.toString(((BytesMessage) receive(consumer)).getBody(byte[].class)));
        assertEqual(7L, ((MapMessage) receive(consumer)).getObject("count"));
        assertEqual(1.5, ((StreamMessage) receive(consumer)).readObject());
        assertEqual(new UUID(1, 2), ((ObjectMessage) receive(consumer)).getObject());
        assertEqual(null, receive(consumer).getBody(Object.class));
        assertEqual(null, ((TextMessage) receive(consumer)).getText());
    }

    void testHeadersAndProperties() throws Exception {
        var message = session.createTextMessage("a");
        Map<String, Object> properties = Map.of("flag", true, "tiny", (byte) 1, "small", (short) 2, "medium", 3,
                "large", 4L, "ratio", 0.5f, "exact", 0.25, "shop", "Магазин", "JMSXGroupID", "customer-7");
        for (var entry : properties.entrySet()) message.setObjectProperty(entry.getKey(), entry.getValue());
        message.setJMSCorrelationID("request-1");
        message.setJMSType("order");
        message.setJMSReplyTo(topic);
        session.createProducer(queue).send(message, DeliveryMode.PERSISTENT, 7, 600_000);
        var received = receive(session.createConsumer(queue));
        for (var entry : properties.entrySet()) assertEqual(entry.getValue(), received.getObjectProperty(entry.getKey()));
        assertEqual(message.getJMSMessageID(), received.getJMSMessageID());
        assertEqual(message.getJMSTimestamp(), received.getJMSTimestamp());
        assertEqual(message.getJMSExpiration(), received.getJMSExpiration());
        assertEqual(List.of("request-1", "order", topic, queue, 7, DeliveryMode.PERSISTENT, false),
                List.of(received.getJMSCorrelationID(), received.getJMSType(), received.getJMSReplyTo(),
                        received.getJMSDestination(), received.getJMSPriority(), received.getJMSDeliveryMode(),
                        received.getJMSRedelivered()));
    }

    void testLargeMessage() throws Exception {
        var body = new byte[5_000_000];
        new Random(1).nextBytes(body);
        var message = session.createBytesMessage();
        message.writeBytes(body);
        var smallFrameSession = connect("?amqp.maxFrameSize=1024").createSession();
        session.createProducer(queue).send(message);
        assertEqual(true, Arrays.equals(body, receive(smallFrameSession.createConsumer(queue)).getBody(byte[].class)));
    }

    void testAsynchronousSendsExceedTheCredit() throws Exception {
        var producer = session.createProducer(queue);
        var completions = new CountDownLatch(5000);
        for (int index = 0; index < 5000; index++) {
            producer.send(session.createTextMessage("" + index), new CompletionListener() {
                public void onCompletion(Message message) { completions.countDown(); }
                public void onException(Message message, Exception error) { error.printStackTrace(); }
            });
        }
        assertEqual(true, completions.await(TIMEOUT_MS, TimeUnit.MILLISECONDS));
        var consumer = session.createConsumer(queue);
        for (int index = 0; index < 5000; index++) assertEqual("" + index, receiveText(consumer));
        assertEqual(null, consumer.receiveNoWait());
    }

    void testPriority() throws Exception {
        var producer = session.createProducer(queue);
        for (int priority : new int[] {1, 9, 4}) {
            producer.send(session.createTextMessage("" + priority), DeliveryMode.PERSISTENT, priority, 0);
        }
        assertEqual(List.of("9", "4", "1"), receiveAvailable(session.createConsumer(queue)));
    }

    void testNoPrefetch() throws Exception {
        var consumer = connect("?jms.prefetchPolicy.all=0").createSession().createConsumer(queue);
        assertEqual(null, consumer.receive(10));
        sendTexts(queue, "a", "b");
        assertEqual("a", consumer.receiveNoWait().getBody(String.class));
        assertEqual(List.of("b"), receiveAvailable(session.createConsumer(queue)));
    }

    void testPrefetchedMessagesAreNotRedelivered() throws Exception {
        sendTexts(queue, "a", "b", "c");
        for (var text : List.of("a", "b", "c")) {
            try (var otherConnection = connect("")) {
                var message = receive(otherConnection.createSession().createConsumer(queue));
                assertEqual(List.of(text, false), List.of(message.getBody(String.class), message.getJMSRedelivered()));
            }
        }
    }

    void testUnacknowledgedMessageIsRedelivered() throws Exception {
        sendTexts(queue, "a", "b");
        try (var otherSession = connection.createSession(Session.CLIENT_ACKNOWLEDGE)) {
            assertEqual("a", receiveText(otherSession.createConsumer(queue)));
        }
        try (var otherConnection = connect("")) {
            assertEqual("a", receiveText(otherConnection.createSession(Session.CLIENT_ACKNOWLEDGE).createConsumer(queue)));
        }
        var consumer = session.createConsumer(queue);
        assertEqual(3, receive(consumer).getIntProperty("JMSXDeliveryCount"));
        assertEqual(1, receive(consumer).getIntProperty("JMSXDeliveryCount"));
    }

    void testTransactionCommitAndRollback() throws Exception {
        sendTexts(queue, "a", "b");
        var transactedSession = connection.createSession(Session.SESSION_TRANSACTED);
        var consumer = transactedSession.createConsumer(queue);
        var producer = transactedSession.createProducer(outputQueue);
        var outputConsumer = session.createConsumer(outputQueue);
        producer.send(session.createTextMessage(receiveText(consumer) + "1"));
        assertEqual(null, outputConsumer.receiveNoWait());
        transactedSession.rollback();
        var message = receive(consumer);
        assertEqual(List.of("a", 2), List.of(message.getBody(String.class), message.getIntProperty("JMSXDeliveryCount")));
        producer.send(session.createTextMessage("a2"));
        transactedSession.commit();
        transactedSession.close();
        assertEqual(List.of("a2"), receiveAvailable(outputConsumer));
        assertEqual(List.of("b"), receiveAvailable(session.createConsumer(queue)));
    }

    void testFailedSendFailsTheCommit() throws Exception {
        var transactedSession = connect("").createSession(Session.SESSION_TRANSACTED);
        var producer = transactedSession.createProducer(null);
        producer.send(queue, session.createTextMessage("a"));
        producer.send(session.createQueue("MISSING"), session.createTextMessage("b"));
        assertThrows(TransactionRolledBackException.class, transactedSession::commit);
        producer.send(queue, session.createTextMessage("c"));
        transactedSession.commit();
        assertEqual(List.of("c"), receiveAvailable(session.createConsumer(queue)));
    }

    void testClosingRollsBack() throws Exception {
        sendTexts(queue, "a");
        try (var otherConnection = connect("")) {
            var transactedSession = otherConnection.createSession(Session.SESSION_TRANSACTED);
            receive(transactedSession.createConsumer(queue));
            transactedSession.createProducer(outputQueue).send(session.createTextMessage("b"));
        }
        assertEqual(true, receive(session.createConsumer(queue)).getJMSRedelivered());
        assertEqual(null, session.createConsumer(outputQueue).receiveNoWait());
    }

    void testBrowser() throws Exception {
        sendTexts(queue, "a", "b", "c");
        assertEqual(List.of("a", "b", "c"), browseTexts(session.createBrowser(queue)));
        assertEqual(List.of("b"), browseTexts(session.createBrowser(queue, "text = 'b'")));
        assertEqual(List.of(), browseTexts(session.createBrowser(outputQueue)));
        assertEqual(List.of("a", "b", "c"), receiveAvailable(session.createConsumer(queue)));
    }

    void testSelector() throws Exception {
        sendTexts(queue, "a", "b", "c");
        var selectiveConsumer = session.createConsumer(queue, "text IN ('b', 'd') AND JMSPriority = 4");
        assertEqual(List.of("b"), receiveAvailable(selectiveConsumer));
        sendTexts(queue, "d", "e");
        assertEqual("d", receiveText(selectiveConsumer));
        assertEqual(List.of("a", "c", "e"), receiveAvailable(session.createConsumer(queue)));
        var unvalidatedSession = connect("?jms.validateSelector=false").createSession();
        assertThrows(JMSException.class, () -> unvalidatedSession.createConsumer(queue, "text ="));
    }

    void testSelectorByMessageAndCorrelationId() throws Exception {
        var producer = session.createProducer(queue);
        var request = session.createTextMessage("request");
        producer.send(request);
        var reply = session.createTextMessage("reply");
        reply.setJMSCorrelationID(request.getJMSMessageID());
        producer.send(reply);
        var literal = "'" + request.getJMSMessageID() + "'";
        assertEqual(List.of("reply"), receiveAvailable(session.createConsumer(queue, "JMSCorrelationID = " + literal)));
        assertEqual(List.of("request"), receiveAvailable(session.createConsumer(queue, "JMSMessageID = " + literal)));
    }

    void testDeliveryDelay() throws Exception {
        var producer = session.createProducer(queue);
        producer.setDeliveryDelay(3_600_000);
        producer.send(session.createTextMessage("in an hour"));
        producer.setDeliveryDelay(300);
        producer.send(session.createTextMessage("soon"));
        var consumer = session.createConsumer(queue);
        var message = receive(consumer);
        assertEqual(true, System.currentTimeMillis() >= message.getJMSDeliveryTime());
        assertEqual("soon", message.getBody(String.class));
        assertEqual(null, consumer.receiveNoWait());
    }

    void testMessageGroups() throws Exception {
        var producer = session.createProducer(queue);
        for (var text : List.of("x1", "x2")) producer.send(createGroupMessage(text));
        var firstMessage = receive(connect("?jms.prefetchPolicy.all=0").createSession(Session.CLIENT_ACKNOWLEDGE)
                .createConsumer(queue));
        assertEqual("x1", firstMessage.getBody(String.class));
        producer.send(createGroupMessage("y1"));
        var otherConsumer = connect("?jms.prefetchPolicy.all=0").createSession().createConsumer(queue);
        assertEqual(List.of("y1"), receiveAvailable(otherConsumer));
        firstMessage.acknowledge();
        assertEqual("x2", receiveText(otherConsumer));
    }

    void testTransactionWithOneGroup() throws Exception {
        var producer = session.createProducer(queue);
        for (var text : List.of("x1", "x2", "x3")) producer.send(createGroupMessage(text));
        var transactedSession = connection.createSession(Session.SESSION_TRANSACTED);
        var consumer = transactedSession.createConsumer(queue);
        for (var text : List.of("x1", "x2", "x3")) {
            assertEqual(text, receiveText(consumer));
            transactedSession.commit();
        }
    }

    void testTransactionWithSeveralMessagesOfOneGroup() throws Exception {
        var producer = session.createProducer(queue);
        producer.send(createGroupMessage("x1"));
        var transactedSession = connection.createSession(Session.SESSION_TRANSACTED);
        var consumer = transactedSession.createConsumer(queue);
        assertEqual("x1", receiveText(consumer));
        for (var text : List.of("x2", "x3")) producer.send(createGroupMessage(text));
        assertEqual("x2", receiveText(consumer));
        var otherConsumer = connect("?jms.prefetchPolicy.all=0").createSession().createConsumer(queue);
        assertEqual(List.of(), receiveAvailable(otherConsumer));
        transactedSession.rollback();
        assertEqual("x1", receiveText(consumer));
        transactedSession.rollback();
        var deliveries = new ArrayList<String>();
        for (int index = 0; index < 3; index++) {
            var message = receive(consumer);
            deliveries.add(message.getBody(String.class) + ":" + message.getIntProperty("JMSXDeliveryCount"));
        }
        assertEqual(List.of("x1:3", "x2:2", "x3:1"), deliveries);
        transactedSession.commit();
        consumer.close();
        assertEqual(List.of(), receiveAvailable(otherConsumer));
    }

    void testAnonymousProducer() throws Exception {
        var subscriber = session.createConsumer(topic);
        var producer = session.createProducer(null);
        producer.send(queue, session.createTextMessage("a"));
        producer.send(topic, session.createTextMessage("b"));
        assertThrows(InvalidDestinationException.class,
                () -> producer.send(session.createQueue("MISSING"), session.createTextMessage("c")));
        assertEqual(List.of("a"), receiveAvailable(session.createConsumer(queue)));
        assertEqual(List.of("b"), receiveAvailable(subscriber));
    }

    void testTemporaryQueue() throws Exception {
        var systemSession = connectAsSystem().createSession();
        var temporaryQueue = systemSession.createTemporaryQueue();
        var request = session.createTextMessage("request");
        request.setJMSReplyTo(temporaryQueue);
        session.createProducer(queue).send(request);
        var replyTo = receive(session.createConsumer(queue)).getJMSReplyTo();
        sendTexts(replyTo, "reply");
        assertThrows(JMSException.class, () -> session.createConsumer(session.createQueue(temporaryQueue.getQueueName())));
        try (var consumer = systemSession.createConsumer(temporaryQueue)) {
            assertEqual("reply", receiveText(consumer));
        }
        temporaryQueue.delete();
        assertThrows(InvalidDestinationException.class, () -> sendTexts(replyTo, "late reply"));
    }

    void testTemporaryTopic() throws Exception {
        var systemSession = connectAsSystem().createSession();
        var temporaryTopic = systemSession.createTemporaryTopic();
        var subscribers = List.of(systemSession.createConsumer(temporaryTopic), systemSession.createConsumer(temporaryTopic));
        sendTexts(session.createTopic(temporaryTopic.getTopicName()), "a");
        for (var subscriber : subscribers) assertEqual("a", receiveText(subscriber));
    }

    void testTopicSubscribers() throws Exception {
        sendTexts(topic, "before");
        var subscriber = session.createConsumer(topic);
        var selectiveSubscriber = session.createConsumer(topic, "text = 'b'");
        var noLocalSubscriber = session.createConsumer(topic, null, true);
        sendTexts(topic, "a", "b");
        connect("").createSession().createProducer(topic).send(session.createTextMessage("remote"));
        assertEqual(List.of("a", "b", "remote"), receiveAvailable(subscriber));
        assertEqual(List.of("b"), receiveAvailable(selectiveSubscriber));
        assertEqual(List.of("remote"), receiveAvailable(noLocalSubscriber));
    }

    void testDurableSubscription() throws Exception {
        try (var subscriberConnection = connect("?jms.clientID=" + name)) {
            subscriberConnection.createSession().createDurableConsumer(topic, "audit", "text <> 'b'", false);
        }
        sendTexts(topic, "a", "b", "c");
        var subscriberSession = connect("?jms.clientID=" + name).createSession();
        try (var subscriber = subscriberSession.createDurableConsumer(topic, "audit", "text <> 'b'", false)) {
            assertEqual(List.of("a", "c"), receiveAvailable(subscriber));
        }
        sendTexts(topic, "d");
        try (var subscriber = subscriberSession.createDurableConsumer(topic, "audit")) {
            assertEqual(List.of(), receiveAvailable(subscriber));
        }
        sendTexts(topic, "e");
        subscriberSession.unsubscribe("audit");
        assertThrows(InvalidDestinationException.class, () -> subscriberSession.unsubscribe("audit"));
        assertEqual(List.of(), receiveAvailable(subscriberSession.createDurableConsumer(topic, "audit")));
    }

    void testSharedDurableSubscription() throws Exception {
        var otherSession = connect("?jms.prefetchPolicy.all=0").createSession();
        var firstSubscriber = otherSession.createSharedDurableConsumer(topic, name);
        var secondSubscriber = connect("?jms.prefetchPolicy.all=0").createSession().createSharedDurableConsumer(topic, name);
        sendTexts(topic, "a", "b", "c");
        assertEqual(List.of("a", "b"), List.of(receiveText(firstSubscriber), receiveText(secondSubscriber)));
        firstSubscriber.close();
        assertThrows(JMSException.class, () -> otherSession.unsubscribe(name));
        secondSubscriber.close();
        try (var subscriber = session.createSharedDurableConsumer(topic, name)) {
            assertEqual(List.of("c"), receiveAvailable(subscriber));
        }
        session.unsubscribe(name);
        assertThrows(InvalidDestinationException.class, () -> session.unsubscribe(name));
    }

    void testSharedSubscription() throws Exception {
        var otherSession = connect("?jms.prefetchPolicy.all=0").createSession();
        var firstSubscriber = otherSession.createSharedConsumer(topic, name);
        var secondSubscriber = otherSession.createSharedConsumer(topic, name);
        var durableSubscriber = session.createSharedDurableConsumer(topic, name);
        sendTexts(topic, "a", "b", "c");
        assertEqual(List.of("a", "b"), List.of(receiveText(firstSubscriber), receiveText(secondSubscriber)));
        assertEqual(List.of("a", "b", "c"), receiveAvailable(durableSubscriber));
        firstSubscriber.close();
        secondSubscriber.close();
        assertEqual(List.of(), receiveAvailable(otherSession.createSharedConsumer(topic, name)));
    }

    void testTopicOfAClass() throws Exception {
        var systemSession = connectAsSystem().createSession();
        systemSession.createProducer(systemSession.createTopic("price")).send(session.createTextMessage("9.99"));
        assertEqual("9.99", receiveText(session.createConsumer(session.createQueue("tills"))));
    }

    void testDuplicateClientId() throws Exception {
        connect("?jms.clientID=" + name);
        assertThrows(InvalidClientIDException.class, () -> connect("?jms.clientID=" + name));
    }

    void testErrors() throws Exception {
        var missingQueue = session.createQueue("MISSING");
        assertThrows(InvalidDestinationException.class, () -> session.createProducer(missingQueue));
        assertThrows(InvalidDestinationException.class, () -> session.createConsumer(missingQueue));
        assertThrows(JMSSecurityException.class,
                () -> new JmsConnectionFactory(arguments[1], "wrong", arguments[0]).createConnection().start());
        var systemSession = connectAsSystem().createSession();
        assertThrows(JMSSecurityException.class, () -> systemSession.createProducer(queue));
        assertThrows(JMSSecurityException.class, () -> systemSession.createConsumer(queue));
        sendTexts(session.createQueue("DEPTH_1"), "a");
        assertThrows(ResourceAllocationException.class, () -> sendTexts(session.createQueue("DEPTH_1"), "b"));
    }

    void testJmsTemplate() throws Exception {
        var template = new JmsTemplate(createFactory(""));
        template.setReceiveTimeout(TIMEOUT_MS);
        template.convertAndSend(name, "a");
        template.convertAndSend(name, Map.of("count", 1));
        assertEqual("a", template.receiveAndConvert(name));
        assertEqual(Map.of("count", 1), template.receiveAndConvert(name));
    }

    void testListenerContainerAndRequestReply() throws Exception {
        var factory = new CachingConnectionFactory(createFactory(""));
        var deliveryCounts = new CopyOnWriteArrayList<Integer>();
        var container = new DefaultMessageListenerContainer();
        container.setConnectionFactory(createFactory(""));
        container.setDestinationName(name);
        container.setSessionTransacted(true);
        container.setConcurrency("2-2");
        container.setReceiveTimeout(50);
        container.setErrorHandler(error -> {});
        container.setMessageListener((SessionAwareMessageListener<TextMessage>) (request, listenerSession) -> {
            int deliveryCount = request.getIntProperty("JMSXDeliveryCount");
            deliveryCounts.add(deliveryCount);
            listenerSession.createProducer(request.getJMSReplyTo())
                    .send(listenerSession.createTextMessage(request.getText() + deliveryCount));
            if (deliveryCount == 1) throw new RuntimeException("The first attempt fails.");
        });
        container.afterPropertiesSet();
        container.start();
        try {
            var template = new JmsTemplate(factory);
            template.setReceiveTimeout(TIMEOUT_MS);
            var reply = template.sendAndReceive(name, templateSession -> templateSession.createTextMessage("attempt "));
            assertEqual("attempt 2", reply.getBody(String.class));
            assertEqual(List.of(1, 2), deliveryCounts);
        } finally {
            container.shutdown();
            factory.destroy();
        }
    }

    void testRedeliveryPolicyRejects() throws Exception {
        sendTexts(queue, "poison");
        var transactedSession = connect("?jms.redeliveryPolicy.maxRedeliveries=1").createSession(Session.SESSION_TRANSACTED);
        var consumer = transactedSession.createConsumer(queue);
        for (int attempt = 1; attempt <= 2; attempt++) {
            assertEqual(attempt, receive(consumer).getIntProperty("JMSXDeliveryCount"));
            transactedSession.rollback();
        }
        assertEqual(null, consumer.receiveNoWait());
        transactedSession.close();
        assertEqual(null, session.createConsumer(queue).receiveNoWait());
    }

    void testPythonMessages() throws Exception {
        var consumer = session.createConsumer(queue);
        var message = (TextMessage) receive(consumer);
        assertEqual(List.of("заказ", 7, "request-1"),
                List.of(message.getText(), message.getIntProperty("shop"), message.getJMSCorrelationID()));
        assertEqual("[0, -1]", Arrays.toString(((BytesMessage) receive(consumer)).getBody(byte[].class)));
        var reply = session.createTextMessage("ответ");
        reply.setIntProperty("shop", 8);
        reply.setJMSCorrelationID(message.getJMSCorrelationID());
        session.createProducer(message.getJMSReplyTo()).send(reply);
    }

    static ConnectionFactory createFactory(String options) {
        return new JmsConnectionFactory(arguments[1], arguments[2], arguments[0] + options);
    }

    Connection connect(String options) throws JMSException {
        return startConnection(createFactory(options).createConnection());
    }

    Connection connectAsSystem() throws JMSException {
        return startConnection(createFactory("").createConnection(arguments[3], arguments[4]));
    }

    Connection startConnection(Connection newConnection) throws JMSException {
        connections.add(newConnection);
        newConnection.start();
        return newConnection;
    }

    /** Sends each text as a body, and as the property "text". */
    void sendTexts(Destination destination, String... texts) throws JMSException {
        try (var producer = session.createProducer(destination)) {
            for (var text : texts) {
                var message = session.createTextMessage(text);
                message.setStringProperty("text", text);
                producer.send(message);
            }
        }
    }

    /** Returns a message whose group is the first character of its text. */
    Message createGroupMessage(String text) throws JMSException {
        var message = session.createTextMessage(text);
        message.setStringProperty("JMSXGroupID", text.substring(0, 1));
        return message;
    }

    static Message receive(MessageConsumer consumer) throws JMSException {
        return Objects.requireNonNull(consumer.receive(TIMEOUT_MS), "No message arrived within the timeout.");
    }

    static String receiveText(MessageConsumer consumer) throws JMSException {
        return receive(consumer).getBody(String.class);
    }

    static List<String> receiveAvailable(MessageConsumer consumer) throws JMSException {
        var texts = new ArrayList<String>();
        for (Message message; (message = consumer.receiveNoWait()) != null; ) texts.add(message.getBody(String.class));
        return texts;
    }

    static List<String> browseTexts(QueueBrowser browser) throws JMSException {
        var texts = new ArrayList<String>();
        for (Enumeration<?> messages = browser.getEnumeration(); messages.hasMoreElements(); ) {
            texts.add(((Message) messages.nextElement()).getBody(String.class));
        }
        browser.close();
        return texts;
    }

    static void assertEqual(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) throw new AssertionError("expected " + expected + ", but got " + actual);
    }

    interface Action { void run() throws Exception; }

    static void assertThrows(Class<? extends Exception> expectedClass, Action action) throws Exception {
        try {
            action.run();
        } catch (Exception error) {
            if (expectedClass.isInstance(error)) return;
            throw error;
        }
        throw new AssertionError("expected " + expectedClass.getName() + ", but nothing was thrown");
    }

    public static void main(String[] commandArguments) throws Exception {
        arguments = commandArguments;
        var selectedNames = List.of(arguments).subList(5, arguments.length);
        for (Method method : JmsScenarios.class.getDeclaredMethods()) {
            var name = method.getName();
            if (!name.startsWith("test") || !(selectedNames.isEmpty() || selectedNames.contains(name))) continue;
            var scenario = new JmsScenarios(name);
            try {
                method.invoke(scenario);
                System.out.println("RESULT " + name + " passed");
            } catch (InvocationTargetException error) {
                var cause = error.getCause();
                var locations = Arrays.stream(cause.getStackTrace())
                        .filter(frame -> frame.getClassName().equals("JmsScenarios")).toList();
                System.out.println("RESULT " + name + " " + cause + " at " + locations);
            }
            for (var openConnection : scenario.connections) openConnection.close();
        }
    }
}
