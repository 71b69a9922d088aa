// Package pressure tests the daemon in a guest that has little memory. It needs root and the build tag lab.
package pressure
