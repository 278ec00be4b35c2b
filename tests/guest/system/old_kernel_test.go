//go:build kernel && oldkernel

package system

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestOldSoftRoCEIsRefused(t *testing.T) {
	const reason = "Soft-RoCE needs Linux 6.1 or later"
	device, _ := endDevices(t)
	_, err := uverbs.Open(device)
	expect.Text(t, err, reason, "this is 5.10")
	for _, command := range []string{"devices", "doctor"} {
		output, err := exec.CommandContext(t.Context(), "pureverbs", command).CombinedOutput()
		if !strings.Contains(strings.Join(strings.Fields(string(output)), " "), reason) {
			t.Errorf("pureverbs %s does not say why the device is refused (%v):\n%s", command, err, output)
		}
	}
}
