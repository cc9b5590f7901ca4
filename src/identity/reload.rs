//! Follows the certificate files. Comparing contents survives every way of replacing a file.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::material::{self, Error, FLAGS, Inputs, Material, Pem};
use super::{Generation, Store};
use crate::file;
use crate::model::{lock, text};
use crate::telemetry::catalog;

pub type Files = Inputs<PathBuf>;

/// Where some PEM text is.
#[derive(Clone)]
pub enum PemSource {
    File(PathBuf),
    Memory(Vec<u8>),
}

impl From<Files> for Inputs<PemSource> {
    fn from(files: Files) -> Self {
        Self {
            tls_cert: PemSource::File(files.tls_cert),
            tls_key: PemSource::File(files.tls_key),
            client_ca: PemSource::File(files.client_ca),
            node_ca_cert: PemSource::File(files.node_ca_cert),
            node_ca_key: PemSource::File(files.node_ca_key),
        }
    }
}

pub struct Watched {
    files: Inputs<PemSource>,
    serving: Part,
    client_ca: Part,
    node_ca: Part,
}

/// Files that are of use only together. Each part fails by itself and keeps its last good contents.
struct Part {
    label: &'static str,
    in_use: Vec<Vec<u8>>,
    failing: Option<Error>,
}

impl Store {
    pub fn from_files(files: Files) -> Result<Self, Error> {
        Self::from_sources(files.into())
    }

    /// Reads the files now, and again at each [`Store::reload`].
    pub fn from_sources(files: Inputs<PemSource>) -> Result<Self, Error> {
        let pem = Pem {
            tls_cert: read(FLAGS.tls_cert, &files.tls_cert)?,
            tls_key: read(FLAGS.tls_key, &files.tls_key)?,
            client_ca: read(FLAGS.client_ca, &files.client_ca)?,
            node_ca_cert: read(FLAGS.node_ca_cert, &files.node_ca_cert)?,
            node_ca_key: read(FLAGS.node_ca_key, &files.node_ca_key)?,
        };
        let mut store = Self::from_pem(&pem)?;
        publish_expiry(&store.current.load().material);
        let part = |label, in_use| Part { label, in_use, failing: None };
        store.watched = Some(Mutex::new(Watched {
            files,
            serving: part("serving", vec![pem.tls_cert, pem.tls_key]),
            client_ca: part("client_ca", vec![pem.client_ca]),
            node_ca: part("node_ca", vec![pem.node_ca_cert, pem.node_ca_key]),
        }));
        Ok(store)
    }

    /// Switches to these sources, and reloads at once.
    pub fn follow(&self, files: Inputs<PemSource>) {
        if let Some(watched) = &self.watched {
            lock(watched).files = files;
        }
        self.reload();
    }

    /// Takes up what has changed on disk. Open connections are not touched.
    pub fn reload(&self) {
        let Some(watched) = &self.watched else { return };
        let Watched { files, serving, client_ca, node_ca } = &mut *lock(watched);
        let old = self.current.load().material.clone();
        let serving = serving
            .changed([(FLAGS.tls_cert, &files.tls_cert), (FLAGS.tls_key, &files.tls_key)], |pem| {
                material::serving(&pem[0], &pem[1])
            });
        let roots = client_ca
            .changed([(FLAGS.client_ca, &files.client_ca)], |pem| material::roots(&pem[0], Some(&old.roots)));
        let node_ca = node_ca.changed(
            [(FLAGS.node_ca_cert, &files.node_ca_cert), (FLAGS.node_ca_key, &files.node_ca_key)],
            |pem| material::node_ca(&pem[0], &pem[1]),
        );
        if serving.is_none() && roots.is_none() && node_ca.is_none() {
            return;
        }
        let material = Material {
            serving: serving.unwrap_or(old.serving),
            roots: roots.unwrap_or(old.roots),
            node_ca: node_ca.unwrap_or(old.node_ca),
        };
        publish_expiry(&material);
        let renewed = Generation::new(material, &self.minter, &self.pins).and_then(|generation| {
            self.current.store(Arc::new(generation));
            self.renew_server_config(|_| {})
        });
        if let Err(error) = renewed {
            tracing::error!(%error, "cannot use the new certificates");
        }
    }
}

impl Part {
    /// What the files now hold, if that is new and good.
    fn changed<T, const N: usize>(
        &mut self,
        files: [(&'static str, &PemSource); N],
        parse: impl FnOnce(&[Vec<u8>]) -> Result<T, Error>,
    ) -> Option<T> {
        let contents: Result<Vec<_>, _> = files.iter().map(|(flag, path)| read(flag, path)).collect();
        let result = contents.and_then(|contents| {
            let parsed = (contents != self.in_use).then(|| parse(&contents)).transpose()?;
            self.in_use = contents;
            Ok(parsed)
        });
        let certificate = self.label;
        catalog::CERTIFICATE_RELOAD_FAILING.gauge([certificate]).set(u8::from(result.is_err()));
        match &result {
            Ok(Some(_)) => tracing::info!(certificate, "reloaded"),
            Err(error) if self.failing.as_ref() != Some(error) => {
                catalog::CERTIFICATE_RELOAD_ERRORS.counter([certificate]).increment(1);
                tracing::warn!(certificate, %error, "keeping the last good files");
            }
            Ok(None) | Err(_) => {}
        }
        self.failing = result.as_ref().err().cloned();
        result.ok().flatten()
    }
}

fn publish_expiry(material: &Material) {
    for (certificate, not_after) in [
        ("serving", material.serving.not_after),
        ("client_ca", material.roots.last_expiry()),
        ("node_ca", material.node_ca.not_after),
    ] {
        catalog::CERTIFICATE_EXPIRY.gauge([certificate]).set(not_after as f64);
    }
}

fn read(flag: &'static str, source: &PemSource) -> Result<Vec<u8>, Error> {
    let path = match source {
        PemSource::File(path) => path,
        PemSource::Memory(text) => return Ok(text.clone()),
    };
    file::read(path).map_err(|error| Error::Unreadable {
        flag,
        path: text::printable(&path.to_string_lossy()),
        cause: error.to_string(),
        missing: error.kind() == io::ErrorKind::NotFound,
    })
}
