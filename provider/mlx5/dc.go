package mlx5

import (
	"errors"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// probeDC asks for a queue pair of the driver's own type, without saying which. The driver tells no
// capability, but refuses that as unsupported if the device has no DC, and otherwise as invalid.
// If the question cannot be asked, creating a real one will tell.
func (c *context) probeDC() bool {
	pd, err := c.AllocPD()
	if err != nil {
		return true
	}
	defer func() { _ = c.Kernel.DeallocPD(pd.Handle) }() // what is left ends with the device
	cq, err := c.NewCQ(provider.CQSpec{Size: 1, Channel: provider.NoChannel})
	if err != nil {
		return true
	}
	defer func() { _, _ = cq.Destroy(), cq.Free() }()
	in := abi.CreateQP{PDHandle: pd.Handle, SendCQHandle: cq.Handle(), RecvCQHandle: cq.Handle(), QPType: abi.QPTDriver}
	_, err = c.Kernel.CreateQP(in, kernel.DriverData{In: kernel.Bytes(&abi.MLX5CreateQP{}), Out: kernel.Bytes(&abi.MLX5CreateQPResp{})})
	return !errors.Is(err, syscall.EOPNOTSUPP)
}

// describeDC adds to the command that creates a queue pair what either half of DC needs.
func describeDC(driver *abi.MLX5CreateQP, spec *provider.QPSpec) {
	switch service := &spec.Send.Service; {
	case service.Target:
		*driver = abi.MLX5CreateQP{Flags: abi.MLX5QPFlagTypeDCT, UIDX: driver.UIDX}
		*driver.AccessKey() = spec.DCKey
	case service.SendOnly:
		driver.Flags |= abi.MLX5QPFlagTypeDCI
	}
}

// ModifyQP learns a target's number, which the device gives out only when it becomes ready to receive.
func (c *context) ModifyQP(qp provider.QP, in abi.ModifyQP) error {
	if !qp.Sends().Service.Target || in.QPState != abi.QPStateRTR {
		return c.Defaults.ModifyQP(qp, in)
	}
	var resp abi.MLX5ModifyQPResp
	if err := c.Kernel.ModifyQP(in, kernel.DriverData{Out: kernel.Bytes(&resp)}); err != nil {
		return err
	}
	qp.(*QP).setNumber(resp.DCTN)
	return nil
}

// QueryQP asks a target only for what it has, since the driver refuses more.
func (c *context) QueryQP(qp provider.QP) (abi.QueryQPResp, error) {
	if service := &qp.Sends().Service; service.Target {
		return c.Kernel.QueryQP(qp.Handle(), abi.QPAttrState|abi.QPAttrPort|abi.QPAttrPKeyIndex|service.Attrs)
	}
	return c.Defaults.QueryQP(qp)
}
