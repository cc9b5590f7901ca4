//! Destroys the sockets that are certainly stranded in the kubelet.

mod proof;
