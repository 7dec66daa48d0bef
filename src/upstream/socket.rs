//! A socket that carries frames, with or without TLS.

use std::{io, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream, rustls::pki_types::ServerName};
use tokio_util::{codec::Decoder, either::Either};

use crate::wire::FrameCodec;

/// For connecting, and again for the TLS handshake.
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Socket {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    buffer: BytesMut,
}

fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(120)))?;
    Ok(stream)
}

impl Socket {
    pub async fn accept(stream: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<Self> {
        let stream = match (tune(stream)?, tls) {
            (stream, None) => Either::Left(stream),
            (stream, Some(tls)) => Either::Right(Box::new(timeout(SETUP_TIMEOUT, tls.accept(stream)).await??.into())),
        };
        Ok(Socket { stream, buffer: BytesMut::new() })
    }

    pub(super) async fn connect(host: &str, port: u16, tls: Option<&TlsConnector>) -> io::Result<Self> {
        let stream = tune(timeout(SETUP_TIMEOUT, TcpStream::connect((host, port))).await??)?;
        let stream = match tls {
            None => Either::Left(stream),
            Some(tls) => {
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                Either::Right(Box::new(timeout(SETUP_TIMEOUT, tls.connect(name, stream)).await??.into()))
            }
        };
        Ok(Socket { stream, buffer: BytesMut::new() })
    }

    /// The next frame. The peer hanging up is [`io::ErrorKind::UnexpectedEof`].
    pub async fn read(&mut self) -> io::Result<Bytes> {
        loop {
            if let Some(frame) = FrameCodec.decode(&mut self.buffer)? {
                return Ok(frame);
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Runs `work`, unless the peer hangs up first and that `matters`.
    pub async fn while_connected<T>(
        &mut self,
        matters: bool,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            Ok(0) | Err(_) = self.stream.read_buf(&mut self.buffer), if matters => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    pub async fn write(&mut self, mut bytes: impl Buf) -> io::Result<()> {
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
