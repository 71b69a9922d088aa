// Package kernels repeats the lab's tests of the client on other kernels. It needs root and the build tag lab.
package kernels
