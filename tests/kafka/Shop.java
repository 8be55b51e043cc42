import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Posts with Java's default HTTP client. The arguments are pairs of a URL and a body. */
public class Shop {
    public static void main(String[] arguments) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        for (int i = 0; i < arguments.length; i += 2) {
            var body = HttpRequest.BodyPublishers.ofString(arguments[i + 1]);
            var request = HttpRequest.newBuilder(URI.create(arguments[i])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
