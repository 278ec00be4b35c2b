package guest

import "testing"

func TestLatestImage(t *testing.T) {
	const names = `linux-image-amd64
linux-image-6.1.0-9-amd64
linux-image-6.1.0-59-amd64
linux-image-6.1.0-60-amd64-unsigned
linux-image-6.1.0-60-cloud-amd64
linux-image-6.12-amd64
linux-image-6.12.43+deb12-amd64
linux-image-7.10.2+deb13-amd64
linux-image-7.3.11+deb13-amd64
`
	for series, want := range map[string]string{
		"6.1":    "linux-image-6.1.0-59-amd64",
		"6.12":   "linux-image-6.12.43+deb12-amd64",
		"7.1":    "",
		"newest": "linux-image-7.10.2+deb13-amd64",
	} {
		if got := latestImage(names, series, "amd64"); got != want {
			t.Errorf("%s: got %q, want %q", series, got, want)
		}
	}
}
