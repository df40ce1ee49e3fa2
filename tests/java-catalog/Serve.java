import java.net.InetSocketAddress;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.servlet.ServletContextHandler;
import org.eclipse.jetty.servlet.ServletHolder;

/** Serve PORT FOLDER: Iceberg's own REST servlet on loopback, in front of its JDBC catalog. */
public class Serve {
    public static void main(String[] arguments) throws Exception {
        var settings = Map.of(
                "type", "jdbc",
                "uri", "jdbc:sqlite:" + arguments[1] + "/catalog.db",
                "clients", "1",
                "warehouse", "file://" + arguments[1]);
        var catalog = CatalogUtil.buildIcebergCatalog("java", settings, new Configuration());
        var handler = new ServletContextHandler();
        handler.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(catalog))), "/*");
        var server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
        server.setHandler(handler);
        server.start();
    }
}
