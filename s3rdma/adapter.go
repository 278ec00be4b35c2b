package s3rdma

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// An adapter is a protection domain on a device that has DC, or else the reason why there is none.
type adapter struct {
	pd       *uverbs.PD
	owned    *uverbs.Device // unless the caller supplied it
	fallback error
}

func openAdapter(device *uverbs.Device) (a adapter, err error) {
	if device == nil {
		device, a.fallback = findDevice()
		a.owned = device
	} else {
		a.fallback = needDC(device)
	}
	if a.fallback != nil {
		return a, nil
	}
	a.pd, err = device.NewPD()
	if err != nil {
		return a, errors.Join(err, a.close())
	}
	openAdapters.Join(a)
	return a, nil
}

func needDC(device *uverbs.Device) error {
	if !device.Supports(uverbs.DCI) {
		return fault.Unsupported("%s lacks the DC transport, which takes a ConnectX", device.Name())
	}
	return nil
}

func findDevice() (*uverbs.Device, error) {
	infos, err := uverbs.Devices()
	reasons := []error{uverbs.ErrNoDevice, err}
	for _, info := range infos {
		if !info.Active {
			reasons = append(reasons, fmt.Errorf("%s has no active port", info.Name))
			continue
		}
		device, err := uverbs.Open(info.Name)
		if err != nil {
			reasons = append(reasons, err)
			continue
		}
		if err := needDC(device); err != nil {
			reasons = append(reasons, err, device.Close())
			continue
		}
		return device, nil
	}
	return nil, errors.Join(reasons...)
}

// close closes the domain, with all that was made in it, and then the CQs.
func (a *adapter) close(cqs ...*uverbs.CQ) error {
	var errs []error
	if a.pd != nil {
		errs = append(errs, a.pd.Close())
		openAdapters.Leave(*a)
	}
	for _, cq := range cqs {
		errs = append(errs, cq.Close())
	}
	if a.owned != nil {
		errs = append(errs, a.owned.Close())
	}
	return errors.Join(errs...)
}
