package tuning_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

func ExampleOr() {
	users := uverbs.ConnectConfig{MTU: 1024}
	kernels := uverbs.ConnectConfig{MTU: 4096, Path: uverbs.Path{TrafficClass: 106}}
	config := tuning.Or(users, kernels)
	fmt.Println(config.MTU, config.Path.TrafficClass)
	// Output: 1024 106
}
