// Package efa is a software model of AWS's Elastic Fabric Adapter, on which Linux's unchanged efa
// driver and libefa run. It delivers out of order, and reports software that breaks the device's rules.
//
// Its layouts follow the driver's headers. It shares no constant with provider/efa, so that a
// mistake in one shows against the other. docs/models.md lists what it guesses.
//
// Each packet is delayed at random by up to 1 ms, and a buffer is read only when its packet leaves. With
// --lockstep, requests run in order. A device without writes is of the first generation, whose CQs have several rings.
// Tests that need the model have the build constraint "kernel && efa". With package control they can record what
// a queue pair is given, corrupt a byte, and block a card's traffic as a wrong security group does.
//
// # Misuse
//
// The model reports:
//
//   - On a send queue: a read of the ring; a store that is not an aligned word; a word that is stored twice or not at
//     all; a wrong phase, flag or reserved bit; an ID that is in flight; a doorbell for too many requests, or in the wrong state.
//   - On a receive queue: descriptors with wrong flags; a doorbell within a request, or for more than the ring holds.
//   - On a CQ: a doorbell for entries that were not written; an overrun, if the CQ has interrupts.
//   - Anywhere: a doorbell of another context, and DMA outside the guest's memory.
package efa
