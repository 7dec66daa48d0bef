//! Writing an archive's volumes.
//!
//! A file is a run of gzip members, which every reader takes as one stream. So several threads can
//! compress at once, and no more than a batch and two parts of an upload are ever in memory.

use std::io::Write;

use anyhow::Result;
use bson::oid::ObjectId;
use bytes::Bytes;
use flate2::write::GzEncoder;
use futures_util::{StreamExt, stream};

use super::{
    manifest::{Checksum, Manifest, Volume},
    upload::{LARGEST_FILE, Upload},
};
use crate::{
    archive::{
        json::Json,
        store::{COMPRESSION, Store, keys},
    },
    doc,
    model::Layout,
    value::{ArrayBuf, Doc},
};

const MEMBER_BYTES: usize = 512 << 10;
const MOST_THREADS: usize = 4;

struct OpenVolume<'a> {
    upload: Upload<'a>,
    documents: u64,
    bson_bytes: u64,
}

pub struct Writer<'a> {
    store: &'a Store,
    manifest: Manifest,
    metadata: Bytes,
    /// Tells its volumes from those that they replace.
    revision: Option<ObjectId>,
    /// A volume that has reached this size takes no further batch.
    volume_bytes: u64,
    threads: usize,
    open: Option<OpenVolume<'a>>,
}

/// `slices` laid end to end, and cut into the pieces that members are made of.
fn pieces<'a>(mut slices: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = Vec<u8>> {
    let mut rest = slices.next();
    std::iter::from_fn(move || {
        let mut piece = Vec::with_capacity(rest.map(|_| MEMBER_BYTES)?);
        while let Some(slice) = rest.filter(|_| piece.len() < MEMBER_BYTES) {
            let (now, later) = slice.split_at(slice.len().min(MEMBER_BYTES - piece.len()));
            piece.extend_from_slice(now);
            rest = if later.is_empty() { slices.next() } else { Some(later) };
        }
        Some(piece)
    })
}

fn compress(bytes: &[u8]) -> std::io::Result<Bytes> {
    let mut member = GzEncoder::new(Vec::new(), COMPRESSION);
    member.write_all(bytes)?;
    // An upload holds on to the member until its part is full, spare capacity included.
    Ok(member.finish()?.into_boxed_slice().into())
}

/// `mongodump`'s metadata file. It leaves out TTLs, which would delete what was restored; validators, which may be
/// younger than the documents; and `unique`, since a key may have had several holders over time.
pub fn encode_metadata(layout: &Layout) -> Result<Bytes> {
    let template = &layout.template;
    let options = ["expireAfterSeconds", "validator", "validationLevel", "validationAction"];
    let lenient = |index: Doc| index.without(&["ns", "expireAfterSeconds", "unique", "prepareUnique"]);
    let metadata = doc! {
        "options": template.options.as_doc().without(&options),
        "indexes": template.indexes().filter(|index| !index.flag("clustered")).map(lenient).collect::<ArrayBuf>(),
        "collectionName": layout.namespace.collection(),
        "type": "collection",
    };
    Ok(compress(&serde_json::to_vec(&Json::canonical(metadata.as_doc()))?)?)
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a Store, manifest: Manifest, metadata: Bytes) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        Writer { store, manifest, metadata, revision: None, volume_bytes: LARGEST_FILE, threads, open: None }
    }

    /// Adds volumes to `manifest` under names that no earlier version of the archive has used.
    pub(super) fn revising(store: &'a Store, manifest: Manifest, metadata: Bytes) -> Self {
        Writer { revision: Some(ObjectId::new()), ..Writer::new(store, manifest, metadata) }
    }

    fn keys(&self) -> [String; 2] {
        keys::volume(&self.manifest.namespace, self.manifest.volumes.len() + 1, self.revision)
    }

    pub async fn write<'d>(&mut self, docs: impl Iterator<Item = Doc<'d>>) -> Result<()> {
        let mut docs = docs.peekable();
        if docs.peek().is_none() {
            return Ok(());
        }
        let key = self.manifest.key(&self.keys()[0]);
        let volume = self.open.get_or_insert_with(|| OpenVolume {
            upload: Upload::new(self.store, key),
            documents: 0,
            bson_bytes: 0,
        });
        let noted = docs.map(|doc| {
            self.manifest.widen_times(doc);
            volume.documents += 1;
            volume.bson_bytes += doc.bytes().len() as u64;
            doc.bytes()
        });
        let mut members = stream::iter(pieces(noted))
            .map(|piece| tokio::task::spawn_blocking(move || compress(&piece)))
            .buffered(self.threads);
        while let Some(member) = members.next().await {
            volume.upload.put(member??).await?;
        }
        drop(members);
        if volume.upload.size() >= self.volume_bytes { self.close_volume().await } else { Ok(()) }
    }

    async fn close_volume(&mut self) -> Result<()> {
        let Some(OpenVolume { upload, documents, bson_bytes }) = self.open.take() else { return Ok(()) };
        let [data, metadata] = self.keys();
        let data = upload.finish(data).await?;
        self.store.put(&self.manifest.key(&metadata), self.metadata.clone()).await?;
        let metadata = Checksum::of(&self.metadata).into_file(metadata);
        self.manifest.volumes.push(Volume { documents, bson_bytes, data, metadata });
        Ok(())
    }

    /// Gives the manifest, which is not stored yet.
    pub async fn finish(mut self) -> Result<Manifest> {
        self.close_volume().await.map(|()| self.manifest)
    }

    /// Tells the store to forget the parts of an upload that will not be finished.
    pub async fn abort(self) {
        if let Some(volume) = self.open {
            volume.upload.abort().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        archive::dump,
        config::Config,
        model::{Namespace, Template},
        value::Date,
    };

    #[tokio::test]
    async fn large_archive_is_cut_into_volumes_between_documents() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(keys::OWNER), "").unwrap();
        let store = Store::open(&format!("file://{}", directory.path().display())).unwrap();
        let config = "upstream = 'x'\n[[collection]]\nnamespace = 'a.b'\ntime_field = 'ts'\nretention = '1d'";
        let namespace = Namespace::new("a", "b");
        let rule = Config::parse(config, |_| None).unwrap().rules.find(&namespace).unwrap().clone();
        let manifest = Manifest::new("id", &Layout::new(namespace, rule, Template::default(), 255), "b");
        let mut writer = Writer { volume_bytes: 2000, ..Writer::new(&store, manifest, "metadata".into()) };
        // One document spans several members.
        let pad = |n| "x".repeat(if n == 500 { 3 * MEMBER_BYTES } else { 10 });
        let docs: Vec<_> = (0..3000).map(|n| doc! { "ts": Date(n), "pad": pad(n) }).collect();
        for batch in docs.chunks(100) {
            writer.write(batch.iter().map(|doc| doc.as_doc())).await.unwrap();
        }
        let manifest = writer.finish().await.unwrap();
        assert!(manifest.volumes.len() > 2);
        assert_eq!((manifest.earliest_ms, manifest.latest_ms), (Some(0), Some(2999)));
        let mut read = Vec::new();
        let keep = async |batch| {
            read.extend(batch);
            Ok(())
        };
        dump::read(&store, &manifest, keep).await.unwrap();
        assert!(read == docs);
    }
}
