import java.util.List;
import java.util.stream.Stream;
import org.openapitools.client.*;
import org.openapitools.client.api.*;
import org.openapitools.client.model.*;

public class Caller {
    static BatchRequest rows(Double... values) {
        return new BatchRequest().data(Stream.of(values).map(List::of).toList());
    }

    public static void main(String[] arguments) throws ApiException {
        ApiClient client = new ApiClient();
        client.updateBaseUri(arguments[0]);
        String name = arguments[1];
        TensorsApi tensors = new TensorsApi(client);

        var config = new LayerConfig().numFeatures(1).averaging(LayerConfig.AveragingEnum.EXACT).eps(2.0);
        new LayersApi(client).createLayer(
            LayersApi.APICreateLayerRequest.newBuilder().name(name).layerConfig(config).build());

        var train = TensorsApi.APITrainRequest.newBuilder().name(name);
        tensors.train(train.batchRequest(rows(1.0, 3.0)).idempotencyKey("first").build());
        var retried = tensors.trainWithHttpInfo(train.build());
        new VersionsApi(client).putSnapshot(
            VersionsApi.APIPutSnapshotRequest.newBuilder().name(name).tag("prod").source(new Source()).build());
        tensors.train(train.batchRequest(rows(90.0, 99.0)).idempotencyKey("second").build());

        BatchAnswer answer = tensors.infer(
            TensorsApi.APIInferRequest.newBuilder().name(name).batchRequest(rows(6.0)).snapshot("prod").build());
        double output = answer.getData().get(0).get(0);
        System.out.println(retried.getHeaders().get("Idempotent-Replayed").get(0) + " " + answer.getVersion() + " " + output);
    }
}
