// Package pressure tests the resident service in a guest that has little memory. It needs root and the build tag lab.
package pressure
