import java.net.URI;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ForkJoinPool;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.rest.RestClient;
import org.apache.flink.runtime.rest.messages.*;
import org.apache.flink.runtime.rest.util.RestClientException;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.gateway.api.operation.OperationHandle;
import org.apache.flink.table.gateway.api.session.SessionHandle;
import org.apache.flink.table.gateway.rest.header.materializedtable.RefreshMaterializedTableHeaders;
import org.apache.flink.table.gateway.rest.header.operation.*;
import org.apache.flink.table.gateway.rest.header.session.*;
import org.apache.flink.table.gateway.rest.header.statement.*;
import org.apache.flink.table.gateway.rest.message.materializedtable.*;
import org.apache.flink.table.gateway.rest.message.operation.OperationMessageParameters;
import org.apache.flink.table.gateway.rest.message.session.*;
import org.apache.flink.table.gateway.rest.message.statement.*;
import org.apache.flink.table.gateway.rest.util.RowFormat;
import org.apache.flink.table.gateway.rest.util.SqlGatewayRestAPIVersion;

/** Refreshes each argument with Flink's own REST client and messages, and prints how it ended. */
public class Refresh {
  static final URI GATEWAY = URI.create(System.getenv("MILLRACE_SERVER"));
  static RestClient client;
  static SessionHandle session;

  public static void main(String[] identifiers) throws Exception {
    client = new RestClient(new Configuration(), ForkJoinPool.commonPool());
    var open = new OpenSessionRequestBody("test", Map.of("millrace.token", System.getenv("MILLRACE_TOKEN")));
    var opened = send(OpenSessionHeaders.getInstance(), EmptyMessageParameters.getInstance(), open);
    session = new SessionHandle(UUID.fromString(opened.getSessionHandle()));
    for (String identifier : identifiers) {
      try {
        System.out.println(refresh(identifier));
      } catch (ExecutionException failure) {
        if (!(failure.getCause() instanceof RestClientException refusal)) {
          throw failure;
        }
        System.out.println("refused: " + refusal.getMessage());
      }
    }
    send(CloseSessionHeaders.getInstance(), new SessionMessageParameters(session), EmptyRequestBody.getInstance());
    client.close();
  }

  static String refresh(String identifier) throws Exception {
    var request = new RefreshMaterializedTableRequestBody(true, "2024-01-01 00:00:00", Map.of(), Map.of(), Map.of());
    var parameters = new RefreshMaterializedTableParameters(session, identifier);
    RowData started = row(send(RefreshMaterializedTableHeaders.getInstance(), parameters, request).getOperationHandle());
    var cluster = Map.of(started.getMap(1).keyArray().getString(0).toString(), started.getMap(1).valueArray().getString(0).toString());
    var statement = new ExecuteStatementRequestBody("DESC JOB '" + started.getString(0) + "'", 0L, cluster);
    while (true) {
      RowData job = row(send(ExecuteStatementHeaders.getInstance(), new SessionMessageParameters(session), statement).getOperationHandle());
      if (!job.getString(2).toString().equals("RUNNING")) {
        return job.getString(1) + " " + job.getString(2);
      }
      Thread.sleep(200);
    }
  }

  static RowData row(String handle) throws Exception {
    var operation = new OperationHandle(UUID.fromString(handle));
    var own = new OperationMessageParameters(session, operation);
    var nothing = EmptyRequestBody.getInstance();
    var status = send(GetOperationStatusHeaders.getInstance(), own, nothing).getStatus();
    var first = send(FetchResultsHeaders.getDefaultInstance(), new FetchResultsMessageParameters(session, operation, 0L, RowFormat.JSON), nothing);
    var last = send(FetchResultsHeaders.getDefaultInstance(), new FetchResultsMessageParameters(session, operation, 1L, RowFormat.PLAIN_TEXT), nothing);
    if (!status.equals("FINISHED") || last.getNextResultUri() != null) {
      throw new IllegalStateException("the operation has not ended");
    }
    send(CloseOperationHeaders.getInstance(), own, nothing);
    return first.getResults().getData().get(0);
  }

  static <R extends RequestBody, P extends ResponseBody, U extends MessageParameters> P send(MessageHeaders<R, P, U> headers, U parameters, R request) throws Exception {
    return client.sendRequest(GATEWAY.getHost(), GATEWAY.getPort(), headers, parameters, request, java.util.List.of(), SqlGatewayRestAPIVersion.V3).get();
  }
}
