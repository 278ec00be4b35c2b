package metrics_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/pureverbs/pureverbs/metrics"
)

func Example() {
	registry, mux := prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(metrics.NewCollector())
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))

	scrape := httptest.NewRecorder()
	mux.ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(scrape.Body.String()) {
		if strings.Contains(line, "pureverbs_qp_connections") {
			fmt.Print(line)
		}
	}
	// Output:
	// # HELP pureverbs_qp_connections Connections that are open.
	// # TYPE pureverbs_qp_connections gauge
	// pureverbs_qp_connections 0
}
