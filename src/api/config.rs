//! `ConfigService`.

use lockstep_proto::v1::{self, config_service_server::ConfigService};
use tonic::{Request, Response};

use super::{Api, Reply, apply, auth, delete, documents, enroll, mutation::Mutation, paging::Page};

#[tonic::async_trait]
impl ConfigService for Api {
    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<v1::ApplyResponse> {
        let (caller, request) = auth::open(request)?;
        let id = if request.validate_only { "" } else { &request.request_id };
        let call = Mutation::new(self.site(&request.cluster)?, caller, id, &request)?;
        let mut response = call.run(|| apply::apply(&call, &request)).await?;
        if !request.validate_only {
            response.warnings.extend(apply::await_enforcement(&call.site).await);
        }
        Ok(Response::new(response))
    }

    async fn recover(&self, request: Request<v1::RecoverRequest>) -> Reply<v1::RecoverResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        Ok(Response::new(call.run(|| super::recover::recover(&call, &request)).await?))
    }

    async fn get_document(
        &self,
        request: Request<v1::GetDocumentRequest>,
    ) -> Reply<v1::GetDocumentResponse> {
        let (caller, request) = auth::open(request)?;
        let site = self.fresh_site(&request.cluster).await?.0;
        let document = documents::get(site, request.kind(), &request.name, caller.role).await?;
        Ok(Response::new(v1::GetDocumentResponse { document: Some(document) }))
    }

    async fn list_documents(
        &self,
        request: Request<v1::ListDocumentsRequest>,
    ) -> Reply<v1::ListDocumentsResponse> {
        let (caller, request) = auth::open(request)?;
        let page = Page::<String>::new(request.page_size, &request.page_token)?;
        let all =
            documents::all(self.site(&request.cluster)?, request.kind(), None, caller.role).await?;
        let (found, next_page_token) =
            page.cut(all.range::<str, _>(page.rest()), |(key, _)| (*key).clone());
        let documents = found.into_iter().map(|(_, document)| document.clone()).collect();
        Ok(Response::new(v1::ListDocumentsResponse { documents, next_page_token }))
    }

    async fn delete_document(
        &self,
        request: Request<v1::DeleteDocumentRequest>,
    ) -> Reply<v1::DeleteDocumentResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        let mut response =
            call.run(|| delete::delete(&call, request.kind(), &request.name)).await?;
        response.notes.extend(apply::await_enforcement(&call.site).await);
        Ok(Response::new(response))
    }

    async fn enroll(&self, request: Request<v1::EnrollRequest>) -> Reply<v1::EnrollResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        let mut response = call.run(|| enroll::enroll(&call, &request.daemon_set)).await?;
        response.warnings.extend(apply::await_enforcement(&call.site).await);
        Ok(Response::new(response))
    }
}
