//! A socket that carries frames, with or without TLS.

use std::{io, sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream, rustls::pki_types::ServerName};
use tokio_util::either::Either;

use super::{Budget, LARGE};
use crate::wire::{Compressor, HEADER, frame_length};

/// The limit for connecting, and again for the TLS handshake.
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Room for one read, which most messages fit.
const BUFFER: usize = 8 * 1024;

pub enum Received {
    Frame(Bytes),
    /// The start of a frame for which the budget had no room.
    Skipped(Bytes),
}

pub struct Socket {
    pub(super) budget: Arc<Budget>,
    is_client: bool,
    /// No frame may be skipped for its size, since it can be the result of a write.
    pub(super) must_keep: bool,
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    buffer: BytesMut,
}

fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(120)))?;
    Ok(stream)
}

impl Socket {
    pub async fn accept(stream: TcpStream, tls: Option<TlsAcceptor>, budget: Arc<Budget>) -> io::Result<Self> {
        let stream = match (tune(stream)?, tls) {
            (stream, None) => Either::Left(stream),
            (stream, Some(tls)) => Either::Right(Box::new(timeout(SETUP_TIMEOUT, tls.accept(stream)).await??.into())),
        };
        Ok(Socket { budget, is_client: true, must_keep: false, stream, buffer: BytesMut::new() })
    }

    pub(super) async fn connect(
        host: &str,
        port: u16,
        tls: Option<&TlsConnector>,
        budget: Arc<Budget>,
    ) -> io::Result<Self> {
        let stream = tune(timeout(SETUP_TIMEOUT, TcpStream::connect((host, port))).await??)?;
        let stream = match tls {
            None => Either::Left(stream),
            Some(tls) => {
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                Either::Right(Box::new(timeout(SETUP_TIMEOUT, tls.connect(name, stream)).await??.into()))
            }
        };
        Ok(Socket { budget, is_client: false, must_keep: false, stream, buffer: BytesMut::new() })
    }

    /// The next frame. The peer hanging up is [`io::ErrorKind::UnexpectedEof`].
    pub async fn read(&mut self) -> io::Result<Received> {
        loop {
            match frame_length(&self.buffer)? {
                Some(length) if self.is_large(length) => {
                    return Box::pin(self.read_large(length)).await;
                }
                Some(length) if length <= self.buffer.len() => {
                    return Ok(Received::Frame(self.buffer.split_to(length).freeze()));
                }
                Some(length @ ..=LARGE) => self.buffer.reserve(length - self.buffer.len()),
                _ => self.buffer.reserve(BUFFER),
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Whether the buffer starts with a frame that is large, as it is or unpacked, and has enough of it to tell its size.
    fn is_large(&self, length: usize) -> bool {
        let unpacks_large = |frame| Compressor::unpacked_size(frame) > Some(LARGE);
        if length > LARGE {
            self.buffer.len() > HEADER + 8
        } else {
            self.buffer.get(..length).is_some_and(unpacks_large)
        }
    }

    /// A large frame gets an allocation of its own, so that an idle connection keeps none of it. It is charged for
    /// what it unpacks to as well.
    async fn read_large(&mut self, length: usize) -> io::Result<Received> {
        let (budget, is_client) = (self.budget.clone(), self.is_client);
        let charge = match self.must_keep {
            true => Some(budget.charge(length)),
            false => budget.reserve(length + Compressor::unpacked_size(&self.buffer).unwrap_or(0), is_client).await,
        };
        let start = self.buffer.split_to(self.buffer.len().min(length)).freeze();
        let mut rest = (&mut self.stream).take((length - start.len()) as u64);
        let Some(charge) = charge else {
            tokio::io::copy(&mut rest, &mut tokio::io::sink()).await?;
            return Ok(Received::Skipped(start));
        };
        let mut frame = Vec::with_capacity(length);
        frame.extend_from_slice(&start);
        let fill = async {
            while frame.len() < length {
                if rest.read_buf(&mut frame).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(())
        };
        (if is_client { budget.unless_slow(fill).await } else { fill.await })?;
        Ok(Received::Frame(charge.attach(frame.into())))
    }

    /// Whether the peer has neither sent anything nor hung up.
    pub fn is_quiet(&self) -> bool {
        let stream = match &self.stream {
            Either::Left(stream) => stream,
            Either::Right(stream) => stream.get_ref().0,
        };
        SockRef::from(stream)
            .peek(&mut [std::mem::MaybeUninit::uninit()])
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Runs `work`. If it is `stoppable`, it ends when the peer hangs up.
    pub async fn while_connected<T>(
        &mut self,
        stoppable: bool,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            Ok(0) | Err(_) = self.stream.read_buf(&mut self.buffer), if stoppable => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    pub async fn write(&mut self, bytes: impl Buf) -> io::Result<()> {
        if self.is_client && bytes.remaining() > LARGE {
            let budget = self.budget.clone();
            return Box::pin(budget.unless_slow(self.write_all(bytes))).await;
        }
        self.write_all(bytes).await
    }

    /// Writes several commands, and meanwhile buffers the replies to the first ones. Otherwise each side could fill the
    /// socket and wait for the other to read.
    pub(super) async fn write_pipelined(&mut self, frames: &[u8]) -> io::Result<()> {
        let ((mut reader, mut writer), buffer) = (tokio::io::split(&mut self.stream), &mut self.buffer);
        let write = async {
            writer.write_all(frames).await?;
            writer.flush().await
        };
        let read = async {
            loop {
                buffer.reserve(BUFFER);
                if reader.read_buf(buffer).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        };
        tokio::select! { biased; written = write => written, failed = read => failed }
    }

    async fn write_all(&mut self, mut bytes: impl Buf) -> io::Result<()> {
        // `Either` would not pass a vectored write on, and a reply would leave in two packets.
        match &mut self.stream {
            Either::Left(stream) => stream.write_all_buf(&mut bytes).await,
            Either::Right(stream) => {
                stream.write_all_buf(&mut bytes).await?;
                stream.flush().await
            }
        }
    }
}
