import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse;
import java.net.http.HttpResponse.BodyHandlers;
import java.time.Duration;
import java.util.UUID;

/**
 * Puts an order, gets it and acks it, using only the Java 17 standard library.
 *
 * <pre>qmgr -n HQ token create java --system erp --put ORDERS --get ORDERS
 * QMGR_URL=http://127.0.0.1:9414 QMGR_TOKEN=... java Exchange.java</pre>
 */
public class Exchange {
    private static final String URL = System.getenv().getOrDefault("QMGR_URL", "http://127.0.0.1:9414");
    private static final String TOKEN = System.getenv("QMGR_TOKEN");
    private static final HttpClient HTTP = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

    public static void main(String[] args) throws InterruptedException {
        try {
            putMessage("ORDERS", "{\"order\": 17}", UUID.randomUUID().toString());
            getAndAck("ORDERS");
        } catch (IOException | IllegalStateException error) {
            System.err.println(error);
            System.exit(1);
        }
    }

    /** The idempotency key makes a retry safe if no response arrives. Use the order number if there is one. */
    static void putMessage(String queue, String body, String key) throws IOException, InterruptedException {
        var request = buildPost("/v1/queues/" + queue + "/messages", body).header("Idempotency-Key", key);
        for (int attempt = 1; ; attempt++) {
            try {
                System.out.println("put " + sendRequest(request).body());
                return;
            } catch (IOException error) {
                if (attempt == 5) throw error;
                Thread.sleep(200L << attempt);
            }
        }
    }

    static void getAndAck(String queue) throws IOException, InterruptedException {
        var message = sendRequest(buildPost("/v1/queues/" + queue + "/get/raw?wait=30", ""));
        if (message.statusCode() == 204) {
            System.out.println("no message arrived");
            return;
        }
        String id = message.headers().firstValue("Qmgr-Id").orElseThrow();
        System.out.println("got " + id + " " + message.body());

        // Ack only once the work is done: if this process exits first, the message is redelivered.
        String receipt = message.headers().firstValue("Qmgr-Receipt").orElseThrow();
        sendRequest(buildPost("/v1/ack", "{\"receipts\": [\"" + receipt + "\"]}"));
        System.out.println("acked " + id);
    }

    static HttpRequest.Builder buildPost(String path, String body) {
        return HttpRequest.newBuilder(URI.create(URL + path))
                .header("Authorization", "Bearer " + TOKEN)
                .timeout(Duration.ofSeconds(60))
                .POST(BodyPublishers.ofString(body));
    }

    static HttpResponse<String> sendRequest(HttpRequest.Builder request) throws IOException, InterruptedException {
        var response = HTTP.send(request.build(), BodyHandlers.ofString());
        if (response.statusCode() >= 400) throw new IllegalStateException(response.body());
        return response;
    }
}
