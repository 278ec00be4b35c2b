// Package s3 runs both ends of examples/s3rdma against a C program on libmlx5.
package s3
