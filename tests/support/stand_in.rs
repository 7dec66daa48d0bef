//! A relay that makes a real server pass for another kind, by changing some commands and answering others itself.

use std::io;

use mongoroll::value::DocBuf;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::gateway::Message;

/// Serves for as long as the runtime runs, and gives its address. Each connection has a copy of `intercept`, which may
/// change a command or give the reply to it.
pub async fn start(
    backend: &str,
    intercept: impl FnMut(&mut DocBuf) -> Option<DocBuf> + Clone + Send + 'static,
) -> String {
    let (listener, backend) = (TcpListener::bind("127.0.0.1:0").await.expect("bind"), backend.to_owned());
    let address = listener.local_addr().expect("an address").to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client, backend.clone(), intercept.clone()));
        }
    });
    address
}

async fn serve(
    mut client: TcpStream,
    backend: String,
    mut intercept: impl FnMut(&mut DocBuf) -> Option<DocBuf>,
) -> io::Result<()> {
    let mut backend = TcpStream::connect(backend).await?;
    loop {
        let mut request = Message::read(&mut client).await?;
        // Without `topologyVersion`, a `hello` gets one reply and no stream of them.
        request.body = request.body.as_doc().without(&["topologyVersion", "maxAwaitTimeMS"]);
        let reply = match intercept(&mut request.body) {
            Some(reply) => reply,
            None => {
                backend.write_all(&request.encode()).await?;
                if !request.expects_reply {
                    continue;
                }
                Message::read(&mut backend).await?.body.as_doc().without(&["topologyVersion"])
            }
        };
        client.write_all(&request.encode_reply(reply.as_doc())).await?;
    }
}
