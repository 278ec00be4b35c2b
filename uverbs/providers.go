package uverbs

import (
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/provider/efa"
	"github.com/pureverbs/pureverbs/provider/mlx5"
	"github.com/pureverbs/pureverbs/provider/rxe"
)

// drivers is the only place outside the providers' folders that names one.
var drivers = []provider.Driver{
	efa.Driver,
	mlx5.Driver,
	rxe.Driver,
}

// findDriver returns the provider for the kernel's driver id, or nil.
func findDriver(id uint32) *provider.Driver {
	if i := slices.IndexFunc(drivers, func(d provider.Driver) bool { return d.ID == id }); i >= 0 {
		return &drivers[i]
	}
	return nil
}

// providerNames lists the providers for a message, as in "mlx5 or rxe".
func providerNames(conjunction string) string {
	names := make([]string, len(drivers))
	for i, d := range drivers {
		names[i] = d.Name
	}
	last := len(names) - 1
	return strings.Join(names[:last], ", ") + " " + conjunction + " " + names[last]
}
